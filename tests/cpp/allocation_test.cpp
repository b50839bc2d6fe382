// Counts calls of operator new. Sanitizers bring their own, so it is left out under them.
#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
#include <gtest/gtest.h>

#include <cstdlib>
#include <random>

#include "attention/cache.h"

namespace {
std::atomic<int64_t> allocations{0};
}

__attribute__((noinline)) void* operator new(size_t bytes) {
  ++allocations;
  if (void* memory = std::malloc(bytes)) return memory;
  throw std::bad_alloc();
}
__attribute__((noinline)) void operator delete(void* memory) noexcept { std::free(memory); }
__attribute__((noinline)) void operator delete(void* memory, size_t) noexcept { std::free(memory); }

namespace skv {
namespace {

// Scratch grows with the sequence, in ever rarer leaps. At a length that it has seen, a step allocates nothing.
TEST(Decode, AllocatesNothing) {
  constexpr int kTokens = 4000, kSteps = 70, kDim = 32;
  std::mt19937 random(1);
  std::vector<float> rows((kTokens + kSteps) * 2 * kDim), out(2 * kDim);
  for (float& x : rows) x = std::normal_distribution<float>()(random);
  const auto view = [](std::vector<float>& x) {
    return View{
        reinterpret_cast<uint8_t*>(x.data()), Format::FP32, {1, kTokens + kSteps, 2, kDim}, {0, 8 * kDim, 4 * kDim, 4}};
  };
  for (const Anchor anchor : {Anchor::SKETCH, Anchor::QUEST, Anchor::FIXED}) {
    for (const int budget : {SelectionParams::kUnlimited, 600}) {
      const SelectionParams params{.budget = budget, .sampled = anchor == Anchor::SKETCH};
      SerialTeam team;
      Cache cache({1, 2, 2, kDim, 128, Format::Q4_0, Format::Q8_0, true}, {anchor, 2, false, 1, 1, 0}, 64);
      Batch batch{{cache.new_sequence(true)}};
      cache.write(team, batch, 0, view(rows), view(rows), kTokens, false);
      int64_t before = 0;
      for (int round = 0; round < 2; ++round) {
        before = allocations;
        for (batch.length = kTokens; batch.length < kTokens + kSteps; ++batch.length) {
          const View token = view(rows)[0].slice(batch.length, batch.length + 1);
          cache.decode(team, batch, {.q = token, .k = token, .v = token, .out = view(out)[0], .params = params});
        }
      }
      EXPECT_EQ(allocations - before, 0) << static_cast<int>(anchor) << " " << budget;
    }
  }
}

}  // namespace
}  // namespace skv
#endif
