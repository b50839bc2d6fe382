#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <numeric>
#include <random>

#include "base/reach.h"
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

TEST(TopK, EqualsSortingEachContest) {
  std::mt19937 random(1);
  Pool pool(3);
  TopK top_k;
  std::vector<Entrant> entrants(6);
  const int rounds = std::getenv("EXPECTED_ISA") ? 24 : 300;  // emulated CPUs are slow
  for (int round = 0; round < rounds; ++round) {
    use_isa(available_isas()[round % available_isas().size()]);
    const int size = 1 + random() % 3000, contests = 1 + round / 7 % 3, each = 6 / contests;
    const int k = random() % (round % 5 ? size : 8 * size),
              period = round % 2 ? 1 + round % 50 : each * size / 1024 | 1;
    std::vector<float> values = weights(random, 6 * size, 1 << round % 16);
    for (size_t i = period / 2; i < values.size(); i += period) values[i] = round % 3 ? -1 : 2;  // some fool the sample
    for (int i = 0; i < 6; ++i) entrants[i].enter(std::span(values).subspan(i * size, size), each * size);
    pool.run([&](Team& team) { top_k.run(team, entrants, contests, k, [](int) {}); });
    for (int contest = 0; contest < contests; ++contest) {
      std::vector<int32_t> winners;
      for (int i = 0; i < each; ++i) {
        for (int index : entrants[contest * each + i].winners()) winners.push_back(i * size + index);
      }
      const auto first = values.begin() + contest * each * size;
      ASSERT_EQ(winners, by_sorting({first, first + each * size}, k)) << round;
    }
  }
}

TEST(Reach, ABudgetIsNeverExceededAndTheNewestTokenIsAlwaysIn) {
  for (const int unit : {1, 16, 100, 256}) {
    for (const int window : {0, 1, 70}) {
      for (const int extra : {0, 1, 50, 1000, Reach::kByLength}) {
        const Reach reach{.budget = extra < 0 ? extra : smallest_budget(unit, window) + extra, .window = window};
        for (int length = 1; length < 3000; ++length) {
          const Extent extent = extent_of(reach, unit == 1 ? 128 : unit, unit, length);
          ASSERT_LT(extent.window_begin, length);
          ASSERT_LE(extent.sink_end + extent.tokens + length - extent.window_begin, budget_of(reach, unit, length));
        }
      }
    }
  }
}

}  // namespace
}  // namespace skv
