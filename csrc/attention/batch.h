// The sequences of one call, and where each stands. Tables and lengths are read when the task runs.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "base/view.h"
#include "store/sequence.h"

namespace skv {

struct Batch {
  std::vector<std::shared_ptr<Sequence>> sequences;
  View table;    // int32 [batch, blocks], for sequences that own no blocks
  View lengths;  // int32 [batch]. Without it, `length` holds for all, or if that is -1, what each has stored.
  int length = -1;
  std::string length_name = "cache_seqlens";  // for errors
  bool trusted = false;                       // the caller knows what its blocks hold, so any length goes
  int max_length = 1 << 30;

  int size() const { return static_cast<int>(sequences.size()); }

  // Checks that sequence `b` can stand at its length and grow by `more` tokens, and returns that length.
  // The sequence gets its table, and is otherwise unchanged.
  int locate(int b, int layer, int more) const;

  // Locates it, and makes the layer end there.
  Sequence& seek(int b, int layer) const;
};

}  // namespace skv
