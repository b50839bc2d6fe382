#include "attention/sequence_slots.h"

#include "base/errors.h"

namespace skv {

void check_store(const SequenceSlots::Sequences& sequences, const BlockStore& store) {
  for (const auto& sequence : sequences) {
    if (&sequence->store() != &store) fail<ValueError>("a sequence belongs to another cache");
  }
}

SequenceSlots::SequenceSlots(int count) : count_(count) {
  if (count < 1) fail<ValueError>("count is ", count, ", and needs to be at least 1");
}

void SequenceSlots::bind(Sequences sequences) {
  if (std::ssize(sequences) != count_) {
    fail<ValueError>("there are ", count_, " slots and ", sequences.size(), " sequences; bind one to each slot");
  }
  check_store(sequences, sequences[0]->store());
  std::lock_guard lock(mutex_);
  sequences_.swap(sequences);  // the argument outlives the lock, so the old sequences are released outside it
}

SequenceSlots::Sequences SequenceSlots::bound(const BlockStore& store) const {
  std::lock_guard lock(mutex_);
  if (sequences_.empty()) fail<RuntimeError>("the sequence slots are unbound; call bind before the task runs");
  check_store(sequences_, store);
  return sequences_;
}

}  // namespace skv
