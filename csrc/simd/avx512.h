// AVX-512 (F, BW, DQ, VL), built plain, with VNNI, and with AMX. portable.h says what each function does.
#pragma once

#include <immintrin.h>

#if defined(__AMX_BF16__)
#define SKV_ISA amx
#elif defined(__AVX512VNNI__)
#define SKV_ISA avx512_vnni
#else
#define SKV_ISA avx512
#endif
#define SKV_LANES 16
#include "simd/vector.h"

namespace skv::SKV_ISA {

SKV_INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
SKV_INLINE Vec max(Vec a, Vec b) { return _mm512_max_ps(a, b); }
SKV_INLINE Vec min(Vec a, Vec b) { return _mm512_min_ps(a, b); }
SKV_INLINE float sum_lanes(Vec x) { return _mm512_reduce_add_ps(x); }
SKV_INLINE float max_lane(Vec x) { return _mm512_reduce_max_ps(x); }

// Each step halves the number of vectors, and the number of lanes that belong to one input.
SKV_INLINE Vec sum_each(const Vec* x) {
  Vec pairs[8], quads[4], octs[2];
  SKV_UNROLL for (int i = 0; i < 8; ++i) {
    pairs[i] = _mm512_unpacklo_ps(x[2 * i], x[2 * i + 1]) + _mm512_unpackhi_ps(x[2 * i], x[2 * i + 1]);
  }
  SKV_UNROLL for (int i = 0; i < 4; ++i) {
    const Vec a = pairs[2 * i], b = pairs[2 * i + 1];
    quads[i] = _mm512_shuffle_ps(a, b, 0x44) + _mm512_shuffle_ps(a, b, 0xee);
  }
  SKV_UNROLL for (int i = 0; i < 2; ++i) {
    const Vec a = quads[2 * i], b = quads[2 * i + 1];
    octs[i] = _mm512_shuffle_f32x4(a, b, 0x88) + _mm512_shuffle_f32x4(a, b, 0xdd);
  }
  return _mm512_shuffle_f32x4(octs[0], octs[1], 0x88) + _mm512_shuffle_f32x4(octs[0], octs[1], 0xdd);
}

SKV_INLINE Words load_u16(const void* from) { return (Words)_mm512_cvtepu16_epi32(load<__m256i>(from)); }
SKV_INLINE void store_u16(void* to, Words x) { store(to, _mm512_cvtepi32_epi16((__m512i)x)); }
SKV_INLINE Vec load_f16(const void* from) { return _mm512_cvtph_ps(load<__m256i>(from)); }
SKV_INLINE void store_f16(void* to, Vec x) { store(to, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }
SKV_INLINE Vec splat_f16(const void* from) { return _mm512_cvtph_ps(_mm256_set1_epi16(load<int16_t>(from))); }
SKV_INLINE Vec load_i8(const uint8_t* from) { return to_float((Ints)_mm512_cvtepi8_epi32(load<__m128i>(from))); }

// The permutation reads only the low four bits of each index.
SKV_INLINE Vec load_i4(const uint8_t* from, bool high) {
  const Words bytes = (Words)_mm512_cvtepu8_epi32(load<__m128i>(from));
  return _mm512_permutexvar_ps((__m512i)(high ? bytes >> 4 : bytes),
                               Vec{-8, -7, -6, -5, -4, -3, -2, -1, 0, 1, 2, 3, 4, 5, 6, 7});
}

SKV_INLINE Vec load_quads(const float* table, const uint8_t* indices) {
  Vec x = _mm512_broadcast_f32x4(_mm_loadu_ps(table + int64_t{4} * indices[0]));
  SKV_UNROLL for (int i = 1; i < 4; ++i) {
    x = _mm512_mask_broadcast_f32x4(x, 0xf << 4 * i, _mm_loadu_ps(table + int64_t{4} * indices[i]));
  }
  return x;
}

SKV_INLINE uint32_t at_least(Vec a, Vec b) { return _mm512_cmp_ps_mask(a, b, _CMP_GE_OQ); }
SKV_INLINE Vec compress(Vec x, uint32_t lanes) { return _mm512_mask_compress_ps(x, lanes, x); }

SKV_INLINE Shorts pair_bytes(const uint8_t* a, const uint8_t* b) {
  const __m512i order = (__m512i)(Words{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} * 0x01010101u);
  const __m512i first = _mm512_shuffle_epi8(_mm512_broadcast_i32x4(load<__m128i>(a)), order);
  return (Shorts)_mm512_mask_shuffle_epi8(first, 0xccccccccccccccccu, _mm512_broadcast_i32x4(load<__m128i>(b)), order);
}

SKV_INLINE Shorts low_bytes(Shorts x) { return (Shorts)_mm512_maddubs_epi16(_mm512_set1_epi16(1), (__m512i)x); }

SKV_INLINE void zip_bytes(const uint8_t* a, const uint8_t* b, Shorts* pairs) {
  const __m512i x = _mm512_cvtepi8_epi16(load<__m256i>(a)), y = _mm512_cvtepi8_epi16(load<__m256i>(b));
  pairs[0] = (Shorts)_mm512_unpacklo_epi16(x, y), pairs[1] = (Shorts)_mm512_unpackhi_epi16(x, y);
}

SKV_INLINE void unzip(Ints* x) {
  constexpr Ints kFirst{0, 1, 2, 3, 16, 17, 18, 19, 4, 5, 6, 7, 20, 21, 22, 23};
  const __m512i a = (__m512i)x[0], b = (__m512i)x[1];
  x[0] = (Ints)_mm512_permutex2var_epi32(a, (__m512i)kFirst, b);
  x[1] = (Ints)_mm512_permutex2var_epi32(a, (__m512i)(kFirst + 8), b);
}

SKV_INLINE void transpose_quads(const Words* from, Words* to) {
  const __m512i x[4] = {(__m512i)from[0], (__m512i)from[1], (__m512i)from[2], (__m512i)from[3]};
  const __m512i low[2] = {_mm512_unpacklo_epi32(x[0], x[1]), _mm512_unpacklo_epi32(x[2], x[3])};
  const __m512i high[2] = {_mm512_unpackhi_epi32(x[0], x[1]), _mm512_unpackhi_epi32(x[2], x[3])};
  to[0] = (Words)_mm512_unpacklo_epi64(low[0], low[1]);
  to[1] = (Words)_mm512_unpackhi_epi64(low[0], low[1]);
  to[2] = (Words)_mm512_unpacklo_epi64(high[0], high[1]);
  to[3] = (Words)_mm512_unpackhi_epi64(high[0], high[1]);
}

SKV_INLINE void load_columns(const uint8_t* const* rows, int64_t offset, Words* columns) {
  Words x[4];
  SKV_UNROLL for (int i = 0; i < 4; ++i) {
    const __m256i half =
        _mm256_loadu2_m128i((const __m128i*)(rows[i + 4] + offset), (const __m128i*)(rows[i] + offset));
    const __m512i three = _mm512_inserti32x4(_mm512_castsi256_si512(half), load<__m128i>(rows[i + 8] + offset), 2);
    x[i] = (Words)_mm512_inserti32x4(three, load<__m128i>(rows[i + 12] + offset), 3);
  }
  transpose_quads(x, columns);
}

template <int Bytes>
SKV_INLINE Words repeat(const void* from) {
  if constexpr (Bytes == 16) return (Words)_mm512_broadcast_i32x4(load<__m128i>(from));
  if constexpr (Bytes == 32) return (Words)_mm512_broadcast_i32x8(load<__m256i>(from));
  return load<Words>(from);
}

SKV_INLINE Words pick_bytes(Words table, Words picks) {
  return (Words)_mm512_shuffle_epi8((__m512i)table, (__m512i)picks);
}
SKV_INLINE Vec pick_lanes(Vec x, Words picks) { return _mm512_permutexvar_ps((__m512i)picks, x); }
SKV_INLINE Words gather(const uint32_t* table, Words at) {
  return (Words)_mm512_i32gather_epi32((__m512i)at, table, 4);
}

#ifdef __AVX512VNNI__
SKV_INLINE Ints pair_dot(Ints sum, Shorts a, Shorts b) {
  return (Ints)_mm512_dpwssd_epi32((__m512i)sum, (__m512i)a, (__m512i)b);
}

SKV_INLINE Ints dot_add(Ints sum, Words codes, int32_t weights) {
  return (Ints)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)codes, _mm512_set1_epi32(weights));
}

SKV_INLINE Ints dot_total(Ints sum) { return sum; }

constexpr int kSignedRaise = 128;
template <bool Signed>
SKV_INLINE Ints byte_dot(Ints sum, Words codes, Words x) {
  return (Ints)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)(Signed ? codes ^ 0x80808080u : codes), (__m512i)x);
}
#else
SKV_INLINE Ints pair_dot(Ints sum, Shorts a, Shorts b) { return sum + (Ints)_mm512_madd_epi16((__m512i)a, (__m512i)b); }

SKV_INLINE Ints dot_add(Ints sum, Words codes, int32_t weights) {
  return (Ints)_mm512_add_epi16((__m512i)sum, _mm512_maddubs_epi16((__m512i)codes, _mm512_set1_epi32(weights)));
}

SKV_INLINE Ints dot_total(Ints sum) { return (Ints)_mm512_madd_epi16((__m512i)sum, _mm512_set1_epi16(1)); }

constexpr int kSignedRaise = 0;
template <bool Signed>
SKV_INLINE Ints byte_dot(Ints sum, Words codes, Words x) {
  __m512i a = (__m512i)codes, b = (__m512i)x;
  if constexpr (Signed) b = _mm512_mask_sub_epi8(b, _mm512_movepi8_mask(a), __m512i{}, b), a = _mm512_abs_epi8(a);
  return sum + dot_total((Ints)_mm512_maddubs_epi16(a, b));
}
#endif

}  // namespace skv::SKV_ISA
