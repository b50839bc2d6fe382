// CUDA's types and intrinsics for one thread of the host, as far as cuda/block_span.cuh needs them.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>

#define __device__

struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};

using std::min;

inline float __uint_as_float(uint32_t bits) { return std::bit_cast<float>(bits); }
inline uint16_t __ushort_as_half(uint16_t bits) { return bits; }

inline float __half2float(uint16_t bits) {
  const int exponent = bits >> 10 & 31, fraction = bits & 1023;
  const float size = std::ldexp(fraction + (exponent ? 1024 : 0), std::max(exponent, 1) - 25);
  return exponent == 31 ? NAN : bits >> 15 ? -size : size;
}

inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t picks) {
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i) result |= ((uint64_t{high} << 32 | low) >> 8 * (picks >> 4 * i & 7) & 255) << 8 * i;
  return result;
}

inline void __pipeline_memcpy_async(void* to, const void* from, size_t bytes) {
  ASSERT_EQ((reinterpret_cast<uintptr_t>(to) | reinterpret_cast<uintptr_t>(from)) % bytes, 0u);
  std::memcpy(to, from, bytes);
}
