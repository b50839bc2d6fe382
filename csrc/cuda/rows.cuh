// Reading stored rows four channels at a time.
#pragma once

#include "cuda/common.cuh"

namespace skv::cuda {

// Four channels of a key or value row, from a multiple of 4.
template <Format F>
__device__ float4 load_four(const uint8_t* row, int channel, int dim) {
  if constexpr (F == Format::FP32) {
    return __ldg(reinterpret_cast<const float4*>(row + 4 * channel));
  } else if constexpr (!is_quantized(F)) {
    const uint2 bits = __ldg(reinterpret_cast<const uint2*>(row + 2 * channel));
    const auto value = [](uint32_t x) {
      return F == Format::BF16 ? __uint_as_float(x << 16) : __half2float(__ushort_as_half(x));
    };
    return {value(bits.x), value(bits.x >> 16), value(bits.y), value(bits.y >> 16)};
  } else {
    constexpr bool kBytes = F == Format::Q8_0;
    const int within = channel % kGroup, half = min(kGroup, dim - channel + within) / 2;
    const bool high = !kBytes && within >= half;
    const uint16_t* group = reinterpret_cast<const uint16_t*>(row + channel / kGroup * row_bytes(F, kGroup));
    const uint16_t* codes = group + 1 + (high ? within - half : within) / 2;
    const float scale = __half2float(__ushort_as_half(__ldg(group)));
    const uint32_t word = __byte_perm(__ldg(codes), __ldg(codes + 1), 0x5410);
    const uint32_t raised = kBytes ? word ^ 0x80808080u : word >> 4 * high & 0x0f0f0f0fu;
    // A byte in the low end of 2^23 is that much above it, with no conversion.
    const auto value = [&](int i) {
      return (__uint_as_float(__byte_perm(raised, 0x4b000000u, 0x7440 + i)) - (0x1p23f + (kBytes ? 128 : 8))) * scale;
    };
    return {value(0), value(1), value(2), value(3)};
  }
}

// A warp reads a row in rounds of this many channels.
constexpr int kRound = 4 * kWarp;

// Calls pick.template operator()<rounds>(), for a power of two that covers a row.
template <class Pick>
auto for_rounds(int dim, Pick pick) {
  static_assert(kMaxDim == 4 * kRound);
  return dim <= kRound       ? pick.template operator()<1>()
         : dim <= 2 * kRound ? pick.template operator()<2>()
                             : pick.template operator()<4>();
}

// Calls pick.template operator()<format>(), on the host or on the device.
#pragma nv_exec_check_disable
template <class Pick>
__host__ __device__ auto for_format(Format format, Pick pick) {
  switch (format) {
    case Format::FP16: return pick.template operator()<Format::FP16>();
    case Format::BF16: return pick.template operator()<Format::BF16>();
    case Format::FP32: return pick.template operator()<Format::FP32>();
    case Format::Q8_0: return pick.template operator()<Format::Q8_0>();
    default: return pick.template operator()<Format::Q4_0>();
  }
}

}  // namespace skv::cuda
