// Softmax weights and thresholds over plain arrays of scores, for the selectors.
#pragma once

#include "simd/math.h"

namespace skv::SKV_ISA {

static float log_sum_exp(const float* x, const float* factors, int64_t count) {
  Vec top = splat(-kInfinity), sum{};
  for (int64_t i = 0; i < count; i += kLanes) top = max(top, load_first(x + i, count - i, -kInfinity));
  const float peak = max_lane(top);
  if (peak == -kInfinity) return peak;
  for (int64_t i = 0; i < count; i += kLanes) {
    const Vec weight = exp(load_first(x + i, count - i, -kInfinity) - peak);
    sum += factors ? weight * load_first(factors + i, count - i, 0) : weight;
  }
  return peak + __builtin_logf(sum_lanes(sum));
}

static void add_weights(const float* x, int64_t count, float lse, float* out) {
  for (int64_t i = 0; i < count; i += kLanes) {
    const Vec weight = exp(min(load_first(x + i, count - i, 0) - lse, Vec{}));
    store_first(out + i, count - i, load_first(out + i, count - i, 0) + weight);
  }
}

static int64_t collect(const float* x, int64_t count, float threshold, int32_t* indices) {
  int64_t found = 0, i = 0;
  for (; i + 64 <= count; i += 64) {
    uint64_t hits = 0;
    SKV_UNROLL for (int j = 0; j < 64; j += kLanes) hits |= uint64_t{at_least(load(x + i + j), splat(threshold))} << j;
    for (; hits; hits &= hits - 1) indices[found++] = static_cast<int32_t>(i + __builtin_ctzll(hits));
  }
  for (; i < count; ++i) {
    if (x[i] >= threshold) indices[found++] = static_cast<int32_t>(i);
  }
  return found;
}

}  // namespace skv::SKV_ISA
