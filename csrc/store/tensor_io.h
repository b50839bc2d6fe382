// One-dimensional slices of callers' tensors, of any float type and stride, to and from padded floats.
#pragma once

#include <cstring>

#include "base/view.h"
#include "kernels/kernels.h"

namespace skv {

// Fills padded_dim(row.shape[0]) floats.
inline void load_row(const View& row, float* out) {
  const int count = static_cast<int>(row.shape[0]), dim = padded_dim(count), size = value_bits(row.format) / 8;
  if (count == dim && row.stride[0] == size) return kernels().decode(row.format, row.data, dim, out);
  uint8_t packed[4 * kMaxDim] = {};
  for (int i = 0; i < count; ++i) std::memcpy(packed + i * size, row.address(i), size);
  kernels().decode(row.format, packed, dim, out);
}

inline void store_row(const float* values, const View& row) {
  const int count = static_cast<int>(row.shape[0]), dim = padded_dim(count), size = value_bits(row.format) / 8;
  if (count == dim && row.stride[0] == size) return kernels().encode(row.format, values, dim, row.data);
  uint8_t packed[4 * kMaxDim];
  kernels().encode(row.format, values, dim, packed);
  for (int i = 0; i < count; ++i) std::memcpy(row.address(i), packed + i * size, size);
}

}  // namespace skv
