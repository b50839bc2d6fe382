// Tensors on the device, as the kernels take them.
#pragma once

#include <cstdint>

#include "base/format.h"

namespace skv::cuda {

using Stream = uintptr_t;

// [rows, heads, head_dim] of float16, bfloat16 or float32. Strides are in elements.
struct Tensor {
  void* data;
  Format format;
  int64_t row_stride, head_stride, channel_stride;
};

}  // namespace skv::cuda
