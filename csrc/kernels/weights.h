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

// Calls body(vector, index of its first lane). Lanes past the end hold -1, which is below every threshold.
template <class Body>
SKV_INLINE void for_weights(const float* x, int64_t count, Body body) {
  int32_t i = 0;
  for (; i + kLanes <= count; i += kLanes) body(load(x + i), i);
  if (i < count) body(load_first(x + i, count - i, -1), i);
}

static int64_t count(const float* x, int64_t length, float threshold) {
  int64_t reached = 0;
  for_weights(x, length, [&](Vec v, int32_t) { reached += __builtin_popcount(at_least(v, splat(threshold))); });
  return reached;
}

// Calls keep(index of a vector, its hits) for each vector in which `find` has any. Most have none, and comparing a
// whole stretch first skips those without a branch each.
template <class Find, class Keep>
SKV_INLINE void for_hits(const float* x, int64_t count, Find find, Keep keep) {
  constexpr int kStretch = 64;
  uint16_t hits[kStretch];
  for (int64_t first = 0; first < count; first += kStretch * kLanes) {
    uint64_t any = 0;
    for_weights(x + first, lesser(kStretch * kLanes, count - first),
                [&](Vec v, int32_t i) { any |= uint64_t{(hits[i / kLanes] = find(v)) != 0} << i / kLanes; });
    for (; any; any &= any - 1) keep(first + __builtin_ctzll(any) * kLanes, hits[__builtin_ctzll(any)]);
  }
}

static int64_t collect(const float* x, int64_t count, float threshold, int32_t* indices) {
  Ints lane;
  for (int i = 0; i < kLanes; ++i) lane[i] = i;
  int64_t found = 0;
  for_hits(
      x, count, [&](Vec v) { return at_least(v, splat(threshold)); },
      [&](int32_t i, uint32_t hits) {
        store(indices + found, compress((Vec)(lane + i), hits));
        found += __builtin_popcount(hits);
      });
  return found;
}

static int64_t collect_values(const float* x, int64_t count, float low, float high, float* values, int64_t* above) {
  int64_t found = 0, higher = 0;
  const auto between = [&](Vec v) {
    const uint32_t over = at_least(v, splat(high));
    higher += __builtin_popcount(over);
    return at_least(v, splat(low)) & ~over;
  };
  for_hits(x, count, between, [&](int32_t i, uint32_t hits) {
    store(values + found, compress(load_first(x + i, count - i, -1), hits));
    found += __builtin_popcount(hits);
  });
  *above = higher;
  return found;
}

}  // namespace skv::SKV_ISA
