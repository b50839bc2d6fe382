// Stream callbacks, and pinning the store's pages.
#pragma once

#include <map>
#include <string>

#include "base/host_call.h"
#include "cuda/tensor.h"

namespace skv::cuda {

// Puts a callback on a stream, and takes ownership of it. In a capture the callback lives as long as the graph and all
// that is instantiated from it.
void launch_host(Stream stream, HostCall* call);

// The id of the stream's graph capture, or 0 if it is not being captured.
uint64_t capture_id(Stream stream);

// Pins exactly the pages in use, where torch's allocator would round up to a power of two.
class PinnedMemory {
 public:
  ~PinnedMemory() { give_up(); }

  // Pins a range. Returns the driver's reason the first time that it refuses, and otherwise nothing. No more is pinned
  // after that, and copies of the rest go through the driver's own pinned buffers.
  std::string pin(uintptr_t address, int64_t bytes);

  void copy(Stream stream, uintptr_t host, uintptr_t device, int64_t bytes, bool to_device) const;

  // Unpins everything. No copy may be in flight.
  void release();

  // The same, and pins no more.
  void give_up() { release(), refused_ = true; }

  int64_t bytes() const { return pinned_; }

  int64_t limit = INT64_MAX;  // bytes; a stand-in for systems that cap pinning, such as WSL2

 private:
  std::map<uintptr_t, uintptr_t> ranges_;  // by end: begin. Each is one registration.
  int64_t pinned_ = 0;
  bool refused_ = false;
};

}  // namespace skv::cuda
