// The arguments of the small operations between a model's matrices, each of which is one kernel on either device.
#pragma once

#include "base/format.h"

namespace skv {

// out = x / rms(x) * (offset + weight), for contiguous rows.
struct NormArguments {
  const void *x, *weight;
  void* out;
  Format format;
  int64_t rows;
  int columns;
  float offset, epsilon;
};

// [batch, heads, tokens, channels], whose channels are contiguous. Strides are in elements.
struct HeadTensor {
  void* data;
  int64_t batch_stride, head_stride, token_stride;

  SKV_METHOD int64_t row(int b, int head, int token) const {
    return b * batch_stride + head * head_stride + token * token_stride;
  }
};

// Rotary embedding of the first `rotary` channels, which pairs channel i with i + rotary / 2.
struct RotaryArguments {
  HeadTensor in[2], out[2];  // the queries, then the keys
  HeadTensor cos, sin;       // of one head
  Format format;
  int batch, tokens, heads[2], head_dim, rotary;
};

}  // namespace skv
