// Encoding one row with a warp, to the same bytes as kernels/codec.h.
#pragma once

#include "cuda/common.cuh"

namespace skv::cuda {

#define SKV_FOR_GROUPS(j, dim) _Pragma("unroll") for (int j = 0; j < kRowRegisters; ++j) if (j * kWarp < (dim))

__device__ inline void encode_row(const float (&x)[kRowRegisters], Format format, int dim, uint8_t* row) {
  const int lane = threadIdx.x % kWarp;
  SKV_FOR_GROUPS (j, dim) {
    const int count = min(kGroup, dim - j * kGroup);
    if (!is_quantized(format)) {
      if (lane < count) store_value(row, format, j * kGroup + lane, x[j]);
      continue;
    }
    uint8_t* group = row + j * row_bytes(format, kGroup);
    const float top = warp_max_magnitude(fabsf(x[j]));
    const float peak = __shfl_sync(kAllLanes, x[j], __ffs(__ballot_sync(kAllLanes, fabsf(x[j]) == top)) - 1);
    const float scale = format == Format::Q8_0 ? top / 127 : peak / -8;
    const float y = __fmul_rn(x[j], fabsf(scale) > 1e-37f ? 1.f / scale : 0.f);
    if (lane == 0) store_value(group, Format::FP16, 0, scale);
    if (format == Format::Q8_0) {
      if (lane < count) group[2 + lane] = static_cast<uint8_t>(static_cast<int>(roundf(y)));
    } else {
      const int low = min(15, static_cast<int>(y + 8.5f)), high = __shfl_down_sync(kAllLanes, low, count / 2);
      if (lane < count / 2) group[2 + lane] = static_cast<uint8_t>(low | high << 4);
    }
  }
}

}  // namespace skv::cuda
