// NEON, which every 64-bit Arm CPU has. portable.h says what each function does.
#pragma once

#include <arm_neon.h>

#define SKV_ISA neon
#define SKV_LANES 4
#include "simd/vector.h"

namespace skv::neon {

SKV_INLINE Vec fma(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }
SKV_INLINE Vec max(Vec a, Vec b) { return vmaxnmq_f32(a, b); }
SKV_INLINE Vec min(Vec a, Vec b) { return vminnmq_f32(a, b); }
SKV_INLINE float sum_lanes(Vec x) { return vaddvq_f32(x); }
SKV_INLINE float max_lane(Vec x) { return vmaxnmvq_f32(x); }
SKV_INLINE Vec sum_each(const Vec* x) { return vpaddq_f32(vpaddq_f32(x[0], x[1]), vpaddq_f32(x[2], x[3])); }

SKV_INLINE Words load_u16(const void* from) { return vmovl_u16(load<uint16x4_t>(from)); }
SKV_INLINE void store_u16(void* to, Words x) { store(to, vmovn_u32(x)); }
SKV_INLINE Vec load_f16(const void* from) { return vcvt_f32_f16(load<float16x4_t>(from)); }
SKV_INLINE void store_f16(void* to, Vec x) { store(to, vcvt_f16_f32(x)); }
SKV_INLINE Vec splat_f16(const void* from) { return splat(load<__fp16>(from)); }

SKV_INLINE uint8x8_t load_four(const uint8_t* from) { return (uint8x8_t)vdup_n_u32(load<uint32_t>(from)); }

SKV_INLINE Vec load_i8(const uint8_t* from) {
  return to_float(vmovl_s16(vget_low_s16(vmovl_s8((int8x8_t)load_four(from)))));
}

SKV_INLINE Vec load_i4(const uint8_t* from, bool high) {
  const Ints bytes = (Ints)vmovl_u16(vget_low_u16(vmovl_u8(load_four(from))));
  return to_float((high ? bytes >> 4 : bytes & 15) - 8);
}

SKV_INLINE Vec load_quads(const float* table, const uint8_t* indices) { return load(table + int64_t{4} * indices[0]); }
SKV_INLINE uint32_t at_least(Vec a, Vec b) { return vaddvq_u32(vcgeq_f32(a, b) & Words{1, 2, 4, 8}); }

// For each set of lanes, the numbers of their bytes.
struct CompressTable {
  uint32_t orders[16][kLanes] = {};
  constexpr CompressTable() {
    for (int lanes = 0; lanes < 16; ++lanes) {
      for (int i = 0, kept = 0; i < kLanes; ++i) {
        if (lanes >> i & 1) orders[lanes][kept++] = 0x03020100u + 0x04040404u * i;
      }
    }
  }
};

SKV_INLINE Vec compress(Vec x, uint32_t lanes) {
  static constexpr CompressTable kTable;
  return (Vec)vqtbl1q_u8((uint8x16_t)x, load<uint8x16_t>(kTable.orders[lanes]));
}

// The sum is kept as pairs of 16-bit halves.
SKV_INLINE Ints dot_add(Ints sum, Words codes, int32_t weights) {
  const int8x16_t a = (int8x16_t)codes, b = (int8x16_t)vdupq_n_s32(weights);
  return (Ints)((int16x8_t)sum + vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b)));
}

SKV_INLINE Ints dot_total(Ints sum) { return vpaddlq_s16((int16x8_t)sum); }

SKV_INLINE Ints pair_dot(Ints sum, Shorts a, Shorts b) {
  return sum + vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b));
}

SKV_INLINE Shorts pair_bytes(const uint8_t* a, const uint8_t* b) {
  return (Shorts)vshll_n_u8(vzip1_u8(load_four(a), load_four(b)), 8);
}

SKV_INLINE Shorts low_bytes(Shorts x) { return vshrq_n_s16(vshlq_n_s16(x, 8), 8); }

SKV_INLINE void zip_bytes(const uint8_t* a, const uint8_t* b, Shorts* pairs) {
  const int8x8x2_t both = vzip_s8(load<int8x8_t>(a), load<int8x8_t>(b));
  pairs[0] = vmovl_s8(both.val[0]), pairs[1] = vmovl_s8(both.val[1]);
}

SKV_INLINE void unzip(Ints*) {}

SKV_INLINE void transpose_quads(const Words* from, Words* to) {
  const uint32x4x2_t even = vzipq_u32(from[0], from[2]), odd = vzipq_u32(from[1], from[3]);
  SKV_UNROLL for (int i = 0; i < 2; ++i) {
    to[2 * i] = vzip1q_u32(even.val[i], odd.val[i]);
    to[2 * i + 1] = vzip2q_u32(even.val[i], odd.val[i]);
  }
}

SKV_INLINE void load_columns(const uint8_t* const* rows, int64_t offset, Words* columns) {
  Words x[4];
  SKV_UNROLL for (int i = 0; i < 4; ++i) x[i] = load<Words>(rows[i] + offset);
  transpose_quads(x, columns);
}

template <int Bytes>
SKV_INLINE Words repeat(const void* from) {
  return load<Words>(from);
}

SKV_INLINE Words pick_bytes(Words table, Words picks) {
  return (Words)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)picks);
}
SKV_INLINE Vec pick_lanes(Vec x, Words picks) { return Vec{x[picks[0]], x[picks[1]], x[picks[2]], x[picks[3]]}; }

SKV_INLINE Words gather(const uint32_t* table, Words at) {
  return Words{table[at[0]], table[at[1]], table[at[2]], table[at[3]]};
}

constexpr int kSignedRaise = 0;
template <bool Signed>
SKV_INLINE Ints byte_dot(Ints sum, Words codes, Words x) {
  const int8x16_t a = (int8x16_t)codes, b = (int8x16_t)x;
  return vpadalq_s16(sum, vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b)));
}

}  // namespace skv::neon
