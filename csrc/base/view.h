// Borrowed, strided tensors. Their owner checks shapes before making one.
#pragma once

#include <cstdint>

#include "base/format.h"

namespace skv {

// A tensor of up to four axes. Strides are in bytes.
struct View {
  uint8_t* data = nullptr;
  Format format = Format::FP32;  // unused for integer tensors
  int64_t shape[4] = {1, 1, 1, 1};
  int64_t stride[4] = {0, 0, 0, 0};

  explicit operator bool() const { return data != nullptr; }

  uint8_t* address(int64_t i, int64_t j = 0, int64_t k = 0) const {
    return data + i * stride[0] + j * stride[1] + k * stride[2];
  }

  template <class T>
  T& at(int64_t i, int64_t j = 0, int64_t k = 0) const {
    return *reinterpret_cast<T*>(address(i, j, k));
  }

  // Drops the first axis.
  View operator[](int64_t i) const {
    return {address(i), format, {shape[1], shape[2], shape[3], 1}, {stride[1], stride[2], stride[3], 0}};
  }

  // Entries `begin` to `end` of the first axis.
  View slice(int64_t begin, int64_t end) const {
    View part = *this;
    part.data = address(begin);
    part.shape[0] = end - begin;
    return part;
  }
};

}  // namespace skv
