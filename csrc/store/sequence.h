// One sequence of tokens in a store.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "base/selection.h"
#include "store/block_store.h"
#include "store/exact_rows.h"
#include "store/importance.h"

namespace skv {

// What a selector chose, kept for later steps and layers.
struct Picks {
  int made_by = -1;                            // a layer, or -1 for nothing chosen
  AttendRange range{};                         // that they were chosen for
  std::vector<std::vector<int32_t>> per_head;  // the first position of each chosen block, or each chosen token
};

// The blocks that decoding may choose among: `blocks` (ascending), and all from `end` on, which the prompt did not
// score.
struct Preselection {
  std::vector<int32_t> blocks;
  int end;
};

// What a sequence keeps for one layer, apart from blocks.
struct LayerState {
  int length = 0;
  int steps = 0;  // decode steps since the last prompt or rewind
  ExactRows exact;
  Picks picks;
  std::optional<Preselection> preselection;
};

// How many tokens per KV head were attended and available, summed over decode steps and layers.
struct Usage {
  double attended = 0, available = 0;
  double largest = 0, latest = 0;  // attended by one layer in one step

  void add(double tokens, int length) {
    attended += tokens;
    available += length;
    largest = std::max(largest, tokens);
    latest = tokens;
  }
};

// Owns what sequences cannot share: the block table, lengths, importance, preselection and latest selections. Callers
// hold the store's mutex, except to destroy a sequence.
class Sequence {
 public:
  // With `own_blocks` the sequence takes blocks from the store as it grows. Otherwise callers set its table,
  // and its importance is kept by physical block, so that several such sequences can share it.
  Sequence(std::shared_ptr<BlockStore> store, std::shared_ptr<Importance> importance, bool own_blocks);

  // Forks a sequence. The two share every block, until one of them writes to it.
  Sequence(const Sequence& other);
  Sequence& operator=(const Sequence&) = delete;
  ~Sequence();

  BlockStore& store() const { return *store_; }
  const Layout& layout() const { return store_->layout; }
  const std::vector<int32_t>& table() const { return table_; }
  uint8_t* block(int layer, int index) const { return store_->block(layer, table_[index]); }

  Importance& importance() const { return *importance_; }
  int importance_key(int index) const { return own_blocks_ ? index : table_[index]; }

  // Takes the blocks that hold `length` tokens from a caller's int32 table, checking each entry.
  void set_table(const View& table, int64_t length);

  // Makes positions [begin, end) of a layer writable. Nothing that can be read changes.
  void reserve(int layer, int begin, int end);

  // Records that those positions are being written, and that the layer ends there.
  void advance(int layer, int begin, int end);

  // Records that prompt tokens have arrived: decode steps count from zero, and select afresh.
  void start_prompt(int layer);

  // Forgets the tokens from `length` on, in one layer or in all.
  void rewind(int layer, int length);
  void truncate(int length);

  int64_t bytes() const;  // apart from blocks

  std::vector<LayerState> layers;
  Usage usage;

 private:
  std::shared_ptr<BlockStore> store_;
  std::shared_ptr<Importance> importance_;
  bool own_blocks_;
  std::vector<int32_t> table_;
  std::vector<bool> listed_;  // by block id: whether a caller's table has it
};

}  // namespace skv
