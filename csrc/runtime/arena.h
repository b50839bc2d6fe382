// Reserved address space for a layer's blocks.
#pragma once

#include <cstdint>

namespace skv {

// A range of addresses that is reserved once and never moves. It reads as zeros, and costs memory only where written.
class Arena {
 public:
  Arena(int64_t bytes, bool huge_pages);
  ~Arena();
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;

  uint8_t* data() const { return data_; }
  int64_t size() const { return size_; }

  // Announces a write to a range, so that the huge pages which it fills whole are used.
  void will_write(int64_t begin, int64_t end);

  // Zeroes a range, giving back the pages that lie wholly in it.
  void discard(int64_t begin, int64_t end);

 private:
  uint8_t *mapping_, *data_;
  int64_t size_;
};

}  // namespace skv
