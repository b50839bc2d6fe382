// The sequences of one call, and their lengths.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "base/view.h"
#include "store/sequence.h"

namespace skv {

// The native form of NativeBatch (python/sparse_kv/core/store.py). Its tensors are read when the task runs.
struct Batch {
  std::vector<std::shared_ptr<Sequence>> sequences;
  View table;    // int32 [batch, blocks], for sequences that own no blocks
  View lengths;  // int32 [batch]. Without it, `length` holds for all, or if that is -1, what each has stored.
  int length = -1;
  std::string length_name = "cache_seqlens";  // for errors
  bool trusted = false;                       // the caller knows what its blocks hold, so any length goes
  int max_length = 1 << 30;

  int size() const { return static_cast<int>(sequences.size()); }

  // Returns the length of sequence `b`, after checking that the length is valid and can grow by `more` tokens. The
  // sequence gets its block table, and is otherwise unchanged.
  int locate(int b, int layer, int more) const;

  // Returns sequence `b`, with the layer's length set to what `locate` gives.
  Sequence& seek(int b, int layer) const;
};

}  // namespace skv
