// What sequence slots hold, refuse, and do when two threads use them.
#include "attention/sequence_slots.h"

#include <gtest/gtest.h>

#include <thread>

#include "attention/cache.h"
#include "base/errors.h"

namespace skv {
namespace {

constexpr Layout kLayout{1, 1, 1, 16, 32, Format::FP16, Format::FP16, false};
constexpr SelectorOptions kOptions{Anchor::SKETCH, 1, false, 1, 1, 0};

TEST(SequenceSlots, HoldTheirSequencesUntilTheNextBind) {
  Cache cache(kLayout, kOptions, 10);
  SequenceSlots slots(1);
  slots.bind({cache.new_sequence(true)});
  cache.claim({.sequences = slots.bound(cache.store())}, 0, 70, true);
  EXPECT_EQ(cache.store().free_blocks(), 7);
  slots.bind({cache.new_sequence(true)});
  EXPECT_EQ(cache.store().free_blocks(), 10);
}

TEST(SequenceSlots, RefuseAWrongCountOrStoreAndKeepWhatWasBound) {
  Cache cache(kLayout, kOptions, 10), other(kLayout, kOptions, 10);
  EXPECT_THROW(SequenceSlots(0), ValueError);
  SequenceSlots slots(2);
  EXPECT_THROW(slots.bound(cache.store()), RuntimeError);
  const SequenceSlots::Sequences pair{cache.new_sequence(true), cache.new_sequence(true)};
  slots.bind(pair);
  EXPECT_THROW(slots.bind({pair[0]}), ValueError);
  EXPECT_THROW(slots.bind({pair[0], other.new_sequence(true)}), ValueError);
  EXPECT_THROW(slots.bound(other.store()), ValueError);
  EXPECT_EQ(slots.bound(cache.store()), pair);
}

TEST(SequenceSlots, CanBeBoundWhileAnotherThreadUsesThem) {
  Cache cache(kLayout, kOptions, 1000);
  SequenceSlots slots(1);
  slots.bind({cache.new_sequence(true)});
  std::thread user([&] {
    for (int i = 0; i < 2000; ++i) {
      const Batch batch{.sequences = slots.bound(cache.store())};
      std::lock_guard lock(cache.store().mutex);
      cache.claim(batch, 0, 1, true);
    }
  });
  for (int i = 0; i < 2000; ++i) slots.bind({cache.new_sequence(true)});
  user.join();
  slots.bind({cache.new_sequence(true)});
  EXPECT_EQ(cache.store().free_blocks(), 1000);
}

}  // namespace
}  // namespace skv
