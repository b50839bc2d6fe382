// Rows to and from floats. Q8_0 and Q4_0 give the same bytes as ggml.
#pragma once

#include "kernels/kernels.h"
#include "simd/math.h"

namespace skv::SKV_ISA {

constexpr int kGroupVecs = kGroup / kLanes;
constexpr int kHalfVecs = kGroupVecs / 2;

// Passes a compile-time format to a generic lambda.
template <Format F>
struct FormatTag {
  static constexpr Format value = F;
};

template <class Body>
SKV_INLINE void with_format(Format format, Body body) {
  switch (format) {
    case Format::FP16: return body(FormatTag<Format::FP16>{});
    case Format::BF16: return body(FormatTag<Format::BF16>{});
    case Format::FP32: return body(FormatTag<Format::FP32>{});
    case Format::Q8_0: return body(FormatTag<Format::Q8_0>{});
    default: return body(FormatTag<Format::Q4_0>{});
  }
}

// Vector `j` of a group, before its scale. `Half` marks the 16-channel group that can end a row.
// Q4_0 keeps a group's first channels in the low halves of its bytes, and the others in the high halves.
template <Format F, bool Half>
SKV_INLINE Vec load_codes(const uint8_t* group, int j) {
  if constexpr (F == Format::FP32) {
    return load(group + 4 * kLanes * j);
  } else if constexpr (F == Format::FP16) {
    return load_f16(group + 2 * kLanes * j);
  } else if constexpr (F == Format::BF16) {
    return load_bf16(group + 2 * kLanes * j);
  } else if constexpr (F == Format::Q8_0) {
    return load_i8(group + 2 + kLanes * j);
  } else if constexpr (Half) {
    const uint64_t bytes = load<uint64_t>(group + 2), spread[2] = {bytes, bytes >> 4};
    return load_i4(reinterpret_cast<const uint8_t*>(spread) + kLanes * j, false);
  } else {
    return load_i4(group + 2 + kLanes * (j % kHalfVecs), j >= kHalfVecs);
  }
}

template <Format F, bool Half>
SKV_INLINE Vec load_values(const uint8_t* group, int j) {
  if constexpr (is_quantized(F)) return load_codes<F, Half>(group, j) * splat_f16(group);
  return load_codes<F, Half>(group, j);
}

static void decode(Format format, const uint8_t* row, int dim, float* out) {
  with_format(format, [&](auto tag) {
    constexpr Format F = tag.value;
    int c = 0;
    for (; c + kGroup <= dim; c += kGroup, row += row_bytes(F, kGroup)) {
      SKV_UNROLL for (int j = 0; j < kGroupVecs; ++j) store(out + c + j * kLanes, load_values<F, false>(row, j));
    }
    if (c == dim) return;
    SKV_UNROLL for (int j = 0; j < kHalfVecs; ++j) store(out + c + j * kLanes, load_values<F, true>(row, j));
  });
}

// The largest magnitude, or NaN if there is one: as integers, NaNs rank above infinity.
static float largest(const float* x, int dim) {
  Ints top{};
  for (int c = 0; c < dim; c += kLanes) {
    const Ints bits = (Ints)abs(load(x + c));
    top = bits > top ? bits : top;
  }
  int32_t result = 0;
  for (int i = 0; i < kLanes; ++i) result = top[i] > result ? top[i] : result;
  return load<float>(&result);
}

// Stores the scale and returns its inverse, which is 0 where the scale is too small to have one.
SKV_INLINE float put_scale(uint8_t* group, float scale) {
  uint16_t halves[kLanes];
  store_f16(halves, splat(scale));
  store(group, halves[0]);
  return __builtin_fabsf(scale) > 1e-37f ? 1.f / scale : 0.f;
}

SKV_INLINE void encode_q8(const float* __restrict x, int count, uint8_t* __restrict group) {
  const float inverse = put_scale(group, largest(x, count) / 127);
  for (int i = 0; i < count; ++i) {
    const float y = x[i] * inverse;  // rounded half away from zero
    group[2 + i] = static_cast<uint8_t>(static_cast<int>(y + __builtin_copysignf(0.49999997f, y)));
  }
}

// The first value of largest magnitude maps to -8.
SKV_INLINE void encode_q4(const float* __restrict x, int count, uint8_t* __restrict group) {
  const Vec top = splat(largest(x, count));
  uint32_t peaks = 1u << (count - 1);
  for (int c = 0; c < count; c += kLanes) peaks |= at_least(abs(load(x + c)), top) << c;
  const float inverse = put_scale(group, x[__builtin_ctz(peaks)] / -8);
  for (int i = 0; i < count / 2; ++i) {
    const int low = lesser(15, static_cast<int>(x[i] * inverse + 8.5f));
    const int high = lesser(15, static_cast<int>(x[i + count / 2] * inverse + 8.5f));
    group[2 + i] = static_cast<uint8_t>(low | high << 4);
  }
}

static void encode(Format format, const float* x, int dim, uint8_t* row) {
  with_format(format, [&](auto tag) {
    constexpr Format F = tag.value;
    if constexpr (is_quantized(F)) {
      constexpr auto encode_group = F == Format::Q8_0 ? encode_q8 : encode_q4;
      int c = 0;
      for (; c + kGroup <= dim; c += kGroup, row += row_bytes(F, kGroup)) encode_group(x + c, kGroup, row);
      if (c < dim) encode_group(x + c, kGroup / 2, row);
    } else {
      for (int c = 0; c < dim; c += kLanes) {
        if constexpr (F == Format::FP32) store(row + 4 * c, load(x + c));
        if constexpr (F == Format::FP16) store_f16(row + 2 * c, load(x + c));
        if constexpr (F == Format::BF16) store_bf16(row + 2 * c, load(x + c));
      }
    }
  });
}

// The orthonormal Walsh-Hadamard transform, on spans of the largest power of two that divides `dim`.
// It is its own inverse.
static void rotate(float* x, int dim) {
  const int span = dim & -dim;
  Ints lane;
  for (int i = 0; i < kLanes; ++i) lane[i] = i;
  for (int c = 0; c < dim; c += kLanes) {
    Vec v = load(x + c) * (1.f / __builtin_sqrtf(static_cast<float>(span)));
    SKV_UNROLL for (int step = 1; step < kLanes; step *= 2) { v = swap_lanes(v, step) + ((lane & step) != 0 ? -v : v); }
    store(x + c, v);
  }
  for (int step = kLanes; step < span; step *= 2) {
    for (int c = 0; c < dim; c += kLanes) {
      if (c & step) continue;
      const Vec a = load(x + c), b = load(x + c + step);
      store(x + c, a + b);
      store(x + c + step, a - b);
    }
  }
}

}  // namespace skv::SKV_ISA
