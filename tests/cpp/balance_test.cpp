// How evenly a step's rows are shared out, on a simulated clock.
#include <gtest/gtest.h>

#include <algorithm>
#include <vector>

#include "attention/attender.h"

namespace skv {
namespace {

// A step's time over that of equal workers. Each takes from its own share, then from the next that has rows left.
double slowdown(int workers, int64_t share, int slowness) {
  std::vector<int64_t> left(workers, share), clock(workers, 0);
  while (std::ranges::max(left) > 0) {
    const auto worker = std::ranges::min_element(clock) - clock.begin();
    auto owner = worker;
    while (left[owner] == 0) owner = (owner + 1) % workers;
    const int64_t rows = std::min(left[owner], Attender::item_rows(left[owner]));
    left[owner] -= rows;
    clock[worker] += rows * (worker == 0 ? slowness : 1);
  }
  return static_cast<double>(std::ranges::max(clock)) / static_cast<double>(share);
}

TEST(Balance, OneSlowWorkerOfFourDelaysALongStepLittle) {
  for (int64_t share = 65536; share <= 2 << 20; share += share / 8) {  // eight heads of 32K to 1M
    EXPECT_EQ(slowdown(4, share, 1), 1) << share;
    EXPECT_LT(slowdown(4, share, 3), 1.4) << share;
  }
}

}  // namespace
}  // namespace skv
