// Vector maths, written once over the instruction set that the unit is compiled for.
#pragma once

#include SKV_SIMD_HEADER

namespace skv::SKV_ISA {

constexpr float kInfinity = __builtin_inff();
constexpr float kLog2e = 1.44269504f;

SKV_INLINE int lesser(int a, int b) { return a < b ? a : b; }

// e^x for x < 88, to about 2e-7, and exactly 0 below -87. With x = n ln 2 + r and |r| <= ln 2 / 2, it is
// 2^n times the Taylor series of e^r. Adding 1.5 * 2^23 rounds n into the low bits of a float, and ln 2 is
// subtracted in two parts, of which the first multiplies exactly.
SKV_INLINE Vec exp(Vec x) {
  const Vec shifted = fma(x, splat(kLog2e), splat(0x1.8p23f)), n = shifted - 0x1.8p23f;
  const Vec r = fma(n, splat(2.12194440e-4f), fma(n, splat(-0.693359375f), x));
  Vec series = splat(1.f / 720);
  const float terms[] = {1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1.f, 1.f};
  SKV_UNROLL for (float term : terms) series = fma(series, r, splat(term));
  return x < -87.f ? Vec{} : series * (Vec)(((Words)shifted + 127u) << 23);
}

// Below 1/4, where the quotient of exponentials would cancel, the Taylor series is exact to float precision.
SKV_INLINE Vec tanh(Vec x) {
  const Vec size = abs(x), decay = exp(size * -2.f), square = x * x;
  Vec series = splat(62.f / 2835);
  const float terms[] = {-17.f / 315, 2.f / 15, -1.f / 3, 1.f};
  SKV_UNROLL for (float term : terms) series = fma(series, square, splat(term));
  const Vec result = size < 0.25f ? size * series : (1.f - decay) / (1.f + decay);
  return (Vec)((Words)result | ((Words)x & 0x80000000u));
}

SKV_INLINE Vec load_bf16(const void* from) { return (Vec)(load_u16(from) << 16); }

// Rounds to nearest even.
SKV_INLINE void store_bf16(void* to, Vec x) {
  const Words bits = (Words)x;
  store_u16(to, x == x ? (bits + 0x7fffu + (bits >> 16 & 1u)) >> 16 : Words{} + 0x7fc0u);
}

// The first `count` floats, which may be fewer than a vector, with `fill` in the other lanes.
SKV_INLINE Vec load_first(const float* from, int64_t count, float fill) {
  if (__builtin_expect(count >= kLanes, 1)) return load(from);
  float lanes[kLanes];
  for (int i = 0; i < kLanes; ++i) lanes[i] = i < count ? from[i] : fill;
  return load(lanes);
}

SKV_INLINE void store_first(float* to, int64_t count, Vec x) {
  if (__builtin_expect(count >= kLanes, 1)) return store(to, x);
  SKV_UNROLL for (int i = 0; i < kLanes; ++i) {
    if (i < count) to[i] = x[i];
  }
}

}  // namespace skv::SKV_ISA
