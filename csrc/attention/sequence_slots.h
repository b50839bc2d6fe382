// Slots that tell a decode task which sequences to use each time it runs.
#pragma once

#include <memory>
#include <vector>

#include "store/sequence.h"

namespace skv {

// A fixed number of rebindable references to sequences, so that one captured CUDA graph can serve any batch of its
// size. Safe on any thread that does not hold a store's mutex, which the last reference to a sequence takes.
class SequenceSlots {
 public:
  using Sequences = std::vector<std::shared_ptr<Sequence>>;

  explicit SequenceSlots(int count);

  int count() const { return count_; }

  // Replaces the bound sequences. Throws ValueError unless there are `count` of them, all of one store.
  void bind(Sequences sequences);

  // Returns the bound sequences. Throws RuntimeError if there are none, and ValueError if they are not `store`'s.
  Sequences bound(const BlockStore& store) const;

 private:
  const int count_;
  mutable ForkSafeMutex mutex_;
  Sequences sequences_;
};

// Throws ValueError unless every sequence belongs to `store`.
void check_store(const SequenceSlots::Sequences& sequences, const BlockStore& store);

}  // namespace skv
