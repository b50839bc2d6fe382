#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <numeric>
#include <random>

#include "base/remainder.h"
#include "base/selection_params.h"
#include "base/sketch_layout.h"
#include "kernels/dispatch.h"
#include "runtime/pool.h"
#include "select/top_k.h"

namespace skv {
namespace {

// Weights over many octaves, with few enough distinct values to tie.
std::vector<float> weights(std::mt19937& random, int count, int distinct) {
  std::vector<float> values(count);
  for (float& x : values) x = std::exp2(-70.f * (random() % distinct) / distinct);
  return values;
}

std::vector<int32_t> by_sorting(const std::vector<float>& values, size_t k) {
  std::vector<int32_t> order(values.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, [&](int a, int b) { return values[a] > values[b]; });
  order.resize(std::min(k, order.size()));
  std::erase_if(order, [&](int i) { return values[i] < 0; });
  std::ranges::sort(order);
  return order;
}

TEST(TopK, EqualsSortingEachScope) {
  std::mt19937 random(1);
  Pool pool(3);
  TopK top_k;
  std::vector<TopKSegment> segments(6);
  const int rounds = std::getenv("EXPECTED_ISA") ? 24 : 300;  // emulated CPUs are slow
  for (int round = 0; round < rounds; ++round) {
    use_isa(available_isas()[round % available_isas().size()]);
    const int size = 1 + random() % 3000, scopes = 1 + round / 7 % 3, each = 6 / scopes;
    const int k = random() % (round % 5 ? size : 8 * size),
              period = round % 2 ? 1 + round % 50 : each * size / 1024 | 1;
    std::vector<float> values = weights(random, 6 * size, 1 << round % 16);
    for (size_t i = period / 2; i < values.size(); i += period) values[i] = round % 3 ? -1 : 2;  // some fool the sample
    for (int i = 0; i < 6; ++i) segments[i].load(std::span(values).subspan(i * size, size), each * size);
    pool.run([&](Team& team) { top_k.run(team, segments, scopes, k, [](int) {}); });
    for (int scope = 0; scope < scopes; ++scope) {
      std::vector<int32_t> winners;
      for (int i = 0; i < each; ++i) {
        for (int index : segments[scope * each + i].winners()) winners.push_back(i * size + index);
      }
      const auto first = values.begin() + scope * each * size;
      ASSERT_EQ(winners, by_sorting({first, first + each * size}, k)) << round;
    }
  }
}

TEST(SelectionParams, ABudgetIsNeverExceededAndTheNewestTokenIsAlwaysIn) {
  for (const int unit : {1, 16, 100, 256}) {
    for (const int window : {0, 1, 70}) {
      for (const int extra : {0, 1, 50, 1000, SelectionParams::kByLength}) {
        const SelectionParams params{.budget = extra < 0 ? extra : smallest_budget(unit, window) + extra,
                                     .window = window};
        for (int length = 1; length < 3000; ++length) {
          const AttendRange range = attend_range(params, unit == 1 ? 128 : unit, unit, length);
          ASSERT_LT(range.window_begin, length);
          ASSERT_LE(range.sink_end + range.tokens + length - range.window_begin, budget_of(params, unit, length));
        }
      }
    }
  }
}

TEST(Remainder, TheSampleFitsItsPlacesAndALargeOneReachesTheWindow) {
  for (const int budget : {SelectionParams::kByLength, 200, 1093, 4096, 30000}) {
    const SelectionParams params{.budget = budget, .sampled = true};
    int64_t candidates = 0;
    for (int length = 31000; length < 3000000; length += length / 97) {
      const AttendRange range = attend_range(params, 128, 1, length);
      const Remainder sample = remainder_of(params, range);
      ASSERT_LE(sample.count, range.tokens * 4 / 5);
      ASSERT_LT(sample.token(sample.count - 1), range.window_begin);
      ASSERT_TRUE(range.extra == 0 || sample.begin + (sample.count + 2) * sample.step > range.window_begin);
      ASSERT_GE(candidates_for(range), candidates);  // buffers are sized for the longest length
      ASSERT_GT(candidates = candidates_for(range), range.tokens);
    }
  }
}

}  // namespace
}  // namespace skv
