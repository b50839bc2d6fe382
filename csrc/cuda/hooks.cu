#include "cuda/hooks.h"

#include <unistd.h>

#include <algorithm>

#include "cuda/common.cuh"

namespace skv::cuda {
namespace {

void call(void* data) { static_cast<HostCall*>(data)->call(static_cast<HostCall*>(data)); }
void release(void* data) { static_cast<HostCall*>(data)->release(static_cast<HostCall*>(data)); }

void call_once(void* data) {
  call(data);
  release(data);
}

}  // namespace

void launch_host(Stream stream, HostCall* host_call) {
  cudaStreamCaptureStatus capture;
  cudaGraph_t graph;
  cudaUserObject_t owner;
  cudaError_t status = cudaStreamGetCaptureInfo(stream_of(stream), &capture, nullptr, &graph);
  const bool captured = status == cudaSuccess && capture == cudaStreamCaptureStatusActive;
  if (status == cudaSuccess) {
    status = captured ? cudaUserObjectCreate(&owner, host_call, release, 1, cudaUserObjectNoDestructorSync)
                      : cudaLaunchHostFunc(stream_of(stream), call_once, host_call);
  }
  if (status != cudaSuccess) release(host_call);
  check(status, "putting a callback on current_cuda_stream");
  if (!captured) return;
  check(cudaGraphRetainUserObject(graph, owner, 1, cudaGraphUserObjectMove), "handing a callback to the graph");
  check(cudaLaunchHostFunc(stream_of(stream), call, host_call), "capturing a callback");
}

uint64_t capture_id(Stream stream) {
  cudaStreamCaptureStatus capture;
  unsigned long long id = 0;
  check(cudaStreamGetCaptureInfo(stream_of(stream), &capture, &id), "asking whether the stream is being captured");
  return capture == cudaStreamCaptureStatusNone ? 0 : id;
}

void PinnedMemory::release() {
  // Relaxed, since the garbage collector may bring us here while this thread captures a graph.
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  cudaThreadExchangeStreamCaptureMode(&mode);
  for (const auto& [end, begin] : ranges_) cudaHostUnregister(reinterpret_cast<void*>(begin));
  cudaThreadExchangeStreamCaptureMode(&mode);
  cudaGetLastError();
  ranges_.clear();
  pinned_ = 0;
}

std::string PinnedMemory::pin(uintptr_t address, int64_t bytes) {
  const uintptr_t page = sysconf(_SC_PAGESIZE), end = round_up(address + bytes, page);
  for (uintptr_t begin = address / page * page; begin < end && !refused_;) {
    const auto next = ranges_.upper_bound(begin);
    if (next != ranges_.end() && next->second <= begin) {
      begin = next->first;
      continue;
    }
    const uintptr_t stop = next == ranges_.end() ? end : std::min(end, next->second);
    const cudaError_t status =
        pinned_ + static_cast<int64_t>(stop - begin) > limit
            ? cudaErrorMemoryAllocation
            : cudaHostRegister(reinterpret_cast<void*>(begin), stop - begin, cudaHostRegisterPortable);
    if (status != cudaSuccess) {
      cudaGetLastError();
      refused_ = true;
      return cudaGetErrorString(status);
    }
    ranges_[stop] = begin;
    pinned_ += stop - begin;
  }
  return {};
}

// One copy may not cross the edge of a registration.
void PinnedMemory::copy(Stream stream, uintptr_t host, uintptr_t device, int64_t bytes, bool to_device) const {
  for (const uintptr_t end = host + bytes; host < end;) {
    const auto next = ranges_.upper_bound(host);
    const uintptr_t size =
        (next == ranges_.end() ? end : std::min(end, next->second <= host ? next->first : next->second)) - host;
    check(cudaMemcpyAsync(reinterpret_cast<void*>(to_device ? device : host),
                          reinterpret_cast<void*>(to_device ? host : device), size,
                          to_device ? cudaMemcpyHostToDevice : cudaMemcpyDeviceToHost, stream_of(stream)),
          "copying blocks");
    host += size;
    device += size;
  }
}

}  // namespace skv::cuda
