// The formats of the KV cache's rows, and their sizes. A row is one token of one head, and decodes by itself.
//
// Per-instruction-set units and CUDA include this file, so its functions have internal linkage: the linker
// must never choose an AVX-512 copy for portable code.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define SKV_METHOD __host__ __device__ constexpr
#else
#define SKV_METHOD constexpr
#endif
#define SKV_SHARED static SKV_METHOD

namespace skv {

// Tensors use the first three. Q8_0 and Q4_0 are ggml's: a float16 scale, then 32 codes.
enum class Format : int { FP16, BF16, FP32, Q8_0, Q4_0 };

constexpr int kGroup = 32;
constexpr int kMaxDim = 512;
// Tokens that share one key mean and one set of sketch scales. Tiles start anew in each block.
constexpr int kTile = 128;

SKV_SHARED int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
SKV_SHARED int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// Rows are padded with zeros to a multiple of 16 channels, so a row ends in a whole or a half group.
SKV_SHARED int padded_dim(int head_dim) { return static_cast<int>(round_up(head_dim, kGroup / 2)); }

SKV_SHARED bool is_quantized(Format format) { return format >= Format::Q8_0; }

SKV_SHARED int value_bits(Format format) {
  if (!is_quantized(format)) return format == Format::FP32 ? 32 : 16;
  return format == Format::Q8_0 ? 8 : 4;
}

SKV_SHARED int row_bytes(Format format, int dim) {
  const int scale_bytes = is_quantized(format) ? 2 : 0;
  return dim * value_bits(format) / 8 + scale_bytes * static_cast<int>(ceil_div(dim, kGroup));
}

// The largest magnitude that the format stores without overflowing a value or a scale.
SKV_SHARED float largest_value(Format format) {
  constexpr float kHalfMax = 65504.f;
  return format == Format::FP16   ? kHalfMax
         : format == Format::Q8_0 ? kHalfMax * 127
         : format == Format::Q4_0 ? kHalfMax * 8
                                  : 3.389e38f;
}

SKV_SHARED const char* format_name(Format format) {
  constexpr const char* kNames[] = {"FP16", "BF16", "FP32", "Q8_0", "Q4_0"};
  return kNames[static_cast<int>(format)];
}

}  // namespace skv
