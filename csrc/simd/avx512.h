// AVX-512 (F, BW, DQ, VL), built with and without VNNI. portable.h says what each function does.
#pragma once

#include <immintrin.h>

#ifdef __AVX512VNNI__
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

#ifdef __AVX512VNNI__
SKV_INLINE Ints dot_add(Ints sum, Words codes, int32_t weights) {
  return (Ints)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)codes, _mm512_set1_epi32(weights));
}

SKV_INLINE Ints dot_total(Ints sum) { return sum; }
#else
SKV_INLINE Ints dot_add(Ints sum, Words codes, int32_t weights) {
  return (Ints)_mm512_add_epi16((__m512i)sum, _mm512_maddubs_epi16((__m512i)codes, _mm512_set1_epi32(weights)));
}

SKV_INLINE Ints dot_total(Ints sum) { return (Ints)_mm512_madd_epi16((__m512i)sum, _mm512_set1_epi16(1)); }
#endif

}  // namespace skv::SKV_ISA
