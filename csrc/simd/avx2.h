// AVX2 with FMA and F16C. portable.h says what each function does.
#pragma once

#include <immintrin.h>

#define SKV_ISA avx2
#define SKV_LANES 8
#include "simd/vector.h"

namespace skv::avx2 {

SKV_INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
SKV_INLINE Vec max(Vec a, Vec b) { return _mm256_max_ps(a, b); }
SKV_INLINE Vec min(Vec a, Vec b) { return _mm256_min_ps(a, b); }

SKV_INLINE float sum_lanes(Vec x) {
  x += _mm256_permute2f128_ps(x, x, 1);
  x += _mm256_permute_ps(x, 0x4e);
  return x[0] + x[1];
}

SKV_INLINE float max_lane(Vec x) {
  x = max(x, _mm256_permute2f128_ps(x, x, 1));
  x = max(x, _mm256_permute_ps(x, 0x4e));
  return max(x, _mm256_permute_ps(x, 0xb1))[0];
}

// Each step halves the number of vectors, and the number of lanes that belong to one input.
SKV_INLINE Vec sum_each(const Vec* x) {
  Vec pairs[4], quads[2];
  SKV_UNROLL for (int i = 0; i < 4; ++i) {
    const Vec a = x[2 * i], b = x[2 * i + 1];
    pairs[i] = _mm256_blend_ps(a, b, 0xaa) + _mm256_permute_ps(_mm256_blend_ps(a, b, 0x55), 0xb1);
  }
  SKV_UNROLL for (int i = 0; i < 2; ++i) {
    const Vec a = pairs[2 * i], b = pairs[2 * i + 1];
    quads[i] = _mm256_blend_ps(a, b, 0xcc) + _mm256_shuffle_ps(a, b, 0x4e);
  }
  return _mm256_blend_ps(quads[0], quads[1], 0xf0) + _mm256_permute2f128_ps(quads[0], quads[1], 0x21);
}

SKV_INLINE Words load_u16(const void* from) { return (Words)_mm256_cvtepu16_epi32(load<__m128i>(from)); }

SKV_INLINE void store_u16(void* to, Words x) {
  store(to, _mm_packus_epi32(_mm256_castsi256_si128((__m256i)x), _mm256_extracti128_si256((__m256i)x, 1)));
}

SKV_INLINE Vec load_f16(const void* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }
SKV_INLINE void store_f16(void* to, Vec x) { store(to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }
SKV_INLINE Vec splat_f16(const void* from) { return _mm256_cvtph_ps(_mm_set1_epi16(load<int16_t>(from))); }

SKV_INLINE Vec load_i8(const uint8_t* from) {
  return to_float((Ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i*)from)));
}

SKV_INLINE Vec load_i4(const uint8_t* from, bool high) {
  const Ints bytes = (Ints)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i*)from));
  return to_float((high ? bytes >> 4 : bytes & 15) - 8);
}

SKV_INLINE Vec load_quads(const float* table, const uint8_t* indices) {
  return _mm256_loadu2_m128(table + int64_t{4} * indices[1], table + int64_t{4} * indices[0]);
}

SKV_INLINE uint32_t at_least(Vec a, Vec b) { return _mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_GE_OQ)); }

// For each set of lanes, their numbers as consecutive bytes.
struct CompressTable {
  uint64_t orders[256] = {};
  constexpr CompressTable() {
    for (int lanes = 0; lanes < 256; ++lanes) {
      for (int i = 7; i >= 0; --i) orders[lanes] = lanes >> i & 1 ? orders[lanes] << 8 | i : orders[lanes];
    }
  }
};

SKV_INLINE Vec compress(Vec x, uint32_t lanes) {
  static constexpr CompressTable kTable;
  return _mm256_permutevar8x32_ps(x, _mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i*)&kTable.orders[lanes])));
}

// The sum is kept as pairs of 16-bit halves.
SKV_INLINE Ints dot_add(Ints sum, Words codes, int32_t weights) {
  return (Ints)_mm256_add_epi16((__m256i)sum, _mm256_maddubs_epi16((__m256i)codes, _mm256_set1_epi32(weights)));
}

SKV_INLINE Ints dot_total(Ints sum) { return (Ints)_mm256_madd_epi16((__m256i)sum, _mm256_set1_epi16(1)); }

SKV_INLINE Ints pair_dot(Ints sum, Shorts a, Shorts b) { return sum + (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b); }

SKV_INLINE Shorts pair_bytes(const uint8_t* a, const uint8_t* b) {
  const __m256i both =
      _mm256_blend_epi32(_mm256_set1_epi64x(load<int64_t>(a)), _mm256_set1_epi64x(load<int64_t>(b)), 0xcc);
  return (Shorts)_mm256_shuffle_epi8(both, (__m256i)(Words{0, 1, 2, 3, 4, 5, 6, 7} * 0x01000100u + 0x08000000u));
}

SKV_INLINE Shorts low_bytes(Shorts x) { return (Shorts)_mm256_maddubs_epi16(_mm256_set1_epi16(1), (__m256i)x); }

SKV_INLINE void zip_bytes(const uint8_t* a, const uint8_t* b, Shorts* pairs) {
  const __m256i x = _mm256_cvtepi8_epi16(load<__m128i>(a)), y = _mm256_cvtepi8_epi16(load<__m128i>(b));
  pairs[0] = (Shorts)_mm256_unpacklo_epi16(x, y), pairs[1] = (Shorts)_mm256_unpackhi_epi16(x, y);
}

SKV_INLINE void unzip(Ints* x) {
  const __m256i a = (__m256i)x[0], b = (__m256i)x[1];
  x[0] = (Ints)_mm256_permute2x128_si256(a, b, 0x20), x[1] = (Ints)_mm256_permute2x128_si256(a, b, 0x31);
}

SKV_INLINE void transpose_quads(const Words* from, Words* to) {
  const __m256i x[4] = {(__m256i)from[0], (__m256i)from[1], (__m256i)from[2], (__m256i)from[3]};
  const __m256i low[2] = {_mm256_unpacklo_epi32(x[0], x[1]), _mm256_unpacklo_epi32(x[2], x[3])};
  const __m256i high[2] = {_mm256_unpackhi_epi32(x[0], x[1]), _mm256_unpackhi_epi32(x[2], x[3])};
  to[0] = (Words)_mm256_unpacklo_epi64(low[0], low[1]);
  to[1] = (Words)_mm256_unpackhi_epi64(low[0], low[1]);
  to[2] = (Words)_mm256_unpacklo_epi64(high[0], high[1]);
  to[3] = (Words)_mm256_unpackhi_epi64(high[0], high[1]);
}

SKV_INLINE void load_columns(const uint8_t* const* rows, int64_t offset, Words* columns) {
  Words x[4];
  SKV_UNROLL for (int i = 0; i < 4; ++i) {
    x[i] = (Words)_mm256_loadu2_m128i((const __m128i*)(rows[i + 4] + offset), (const __m128i*)(rows[i] + offset));
  }
  transpose_quads(x, columns);
}

template <int Bytes>
SKV_INLINE Words repeat(const void* from) {
  if constexpr (Bytes == 16) return (Words)_mm256_broadcastsi128_si256(load<__m128i>(from));
  return load<Words>(from);
}

SKV_INLINE Words pick_bytes(Words table, Words picks) {
  return (Words)_mm256_shuffle_epi8((__m256i)table, (__m256i)picks);
}
SKV_INLINE Vec pick_lanes(Vec x, Words picks) { return _mm256_permutevar8x32_ps(x, (__m256i)picks); }

// The gather instruction is slow on many of these CPUs, and qemu 7 gets it wrong for one register.
SKV_INLINE Words gather(const uint32_t* table, Words at) {
  return Words{table[at[0]], table[at[1]], table[at[2]], table[at[3]],
               table[at[4]], table[at[5]], table[at[6]], table[at[7]]};
}

constexpr int kSignedRaise = 0;
template <bool Signed>
SKV_INLINE Ints byte_dot(Ints sum, Words codes, Words x) {
  const __m256i a = (__m256i)codes, b = (__m256i)x;
  const __m256i pairs =
      Signed ? _mm256_maddubs_epi16(_mm256_abs_epi8(a), _mm256_sign_epi8(b, a)) : _mm256_maddubs_epi16(a, b);
  return sum + dot_total((Ints)pairs);
}

}  // namespace skv::avx2
