// What all kernels share: error checks, element access and reductions over a warp.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "cuda/tensor.h"

namespace skv::cuda {

constexpr int kWarp = 32;
constexpr unsigned kAllLanes = 0xffffffffu;
// A warp holds a row as channels lane, lane + 32, and so on: one group of the codecs per register.
constexpr int kRowRegisters = kMaxDim / kWarp;

// For kernels that have a thread for each channel. Only the widest heads need more than half of the most.
inline int channel_threads(int dim) { return dim <= kMaxDim / 2 ? kMaxDim / 2 : kMaxDim; }

inline void check(cudaError_t status, const char* what) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // so that the next call does not report it again
  throw std::runtime_error(std::string(what) + ": " + cudaGetErrorString(status));
}

inline cudaStream_t stream_of(Stream stream) { return reinterpret_cast<cudaStream_t>(stream); }

// Calls `pick` with a value of the format's type.
template <class Pick>
auto for_type(Format format, Pick pick) {
  if (format == Format::FP32) return pick(float{});
  return format == Format::FP16 ? pick(__half{}) : pick(__nv_bfloat16{});
}

__device__ inline float load_value(const void* data, Format format, int64_t i) {
  if (format == Format::FP32) return static_cast<const float*>(data)[i];
  if (format == Format::FP16) return __half2float(static_cast<const __half*>(data)[i]);
  return __bfloat162float(static_cast<const __nv_bfloat16*>(data)[i]);
}

__device__ inline void store_value(void* data, Format format, int64_t i, float x) {
  if (format == Format::FP32) {
    static_cast<float*>(data)[i] = x;
  } else if (format == Format::FP16) {
    static_cast<__half*>(data)[i] = __float2half_rn(x);
  } else {
    static_cast<__nv_bfloat16*>(data)[i] = __float2bfloat16_rn(x);
  }
}

__device__ inline int64_t index_of(const Tensor& t, int64_t row, int head, int channel) {
  return row * t.row_stride + head * t.head_stride + channel * t.channel_stride;
}

// Channels from `head_dim` on are padding: they read as zero, and are not written.
__device__ inline float get(const Tensor& t, int64_t row, int head, int channel, int head_dim) {
  return channel < head_dim ? load_value(t.data, t.format, index_of(t, row, head, channel)) : 0.f;
}

__device__ inline void put(const Tensor& t, int64_t row, int head, int channel, int head_dim, float x) {
  if (channel < head_dim) store_value(t.data, t.format, index_of(t, row, head, channel), x);
}

__device__ inline void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// For thread `own` of `threads` that share the lines.
__device__ inline void prefetch_together(const void* begin, int bytes, int own, int threads) {
#pragma unroll 1
  for (int at = 128 * own; at < bytes + 127; at += 128 * threads) {
    prefetch(static_cast<const uint8_t*>(begin) + min(at, bytes - 1));
  }
}

__device__ inline float warp_sum(float x) {
  for (int step = kWarp / 2; step > 0; step /= 2) x += __shfl_xor_sync(kAllLanes, x, step);
  return x;
}

__device__ inline float warp_max(float x) {
  for (int step = kWarp / 2; step > 0; step /= 2) x = fmaxf(x, __shfl_xor_sync(kAllLanes, x, step));
  return x;
}

// For values that are not negative, whose bits order as they do.
__device__ inline float warp_max_magnitude(float x) {
  return __uint_as_float(__reduce_max_sync(kAllLanes, __float_as_uint(x)));
}

}  // namespace skv::cuda
