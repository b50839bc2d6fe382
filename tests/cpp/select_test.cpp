#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include "base/reach.h"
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

TEST(TopK, OfManyEqualsSorting) {
  std::mt19937 random(1);
  for (int round = 0; round < 200; ++round) {
    std::vector<float> values = weights(random, 1 + random() % 20000, 1 << round % 16);
    for (size_t i = 0; i < values.size(); i += 1 + round % 50) values[i] = round % 3 ? -1 : 2;
    const int k = random() % 1500;
    std::vector<int32_t> winners;
    top_k_of_many(values, k, winners);
    ASSERT_EQ(winners, by_sorting(values, k)) << round;
  }
}

TEST(TopK, OverSeveralListsEqualsSortingThemTogether) {
  std::mt19937 random(2);
  Pool pool(3);
  for (int round = 0; round < 200; ++round) {
    const int size = 1 + random() % 700, k = random() % (4 * size);
    const std::vector<float> values = weights(random, 3 * size, 1 << round % 16);
    std::vector<Entrant> entrants(3);
    for (int i = 0; i < 3; ++i) entrants[i].weights = std::span(values).subspan(i * size, size);
    pool.run([&](Team& team) { top_k(team, entrants, k); });
    std::vector<int32_t> winners;
    for (int i = 0; i < 3; ++i) {
      for (int index : entrants[i].winners) winners.push_back(i * size + index);
    }
    ASSERT_EQ(winners, by_sorting(values, k)) << round;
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
