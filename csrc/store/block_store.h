// The blocks of one cache.
#pragma once

#include <memory>
#include <set>
#include <span>
#include <vector>

#include "base/layout.h"
#include "runtime/arena.h"
#include "store/fork_safe_mutex.h"

namespace skv {

// Allocates blocks and counts their references. A block holds what sequences can share: rows, and summaries of its
// keys.
class BlockStore {
 public:
  // `summary_bytes` is per block and KV head. A `capacity` of 0 means as many blocks as the machine could hold.
  BlockStore(const Layout& layout, int64_t summary_bytes, bool tiled_summaries, int capacity);

  const Layout layout;
  const int64_t summary_bytes;
  const bool tiled_summaries;  // a summary is a list of equal parts, each made from one tile alone
  const int capacity;
  ForkSafeMutex mutex;  // held by the task that is using the store or any of its sequences

  uint8_t* block(int layer, int id) const { return layers_[layer]->rows.data() + id * block_bytes_; }

  // A head's summaries lie together, since they are scanned together.
  uint8_t* summary(int layer, int id, int head) const {
    return layers_[layer]->summaries.data() + (int64_t{head} * capacity + id) * summary_bytes;
  }

  // How many of a block's first tokens its summary is up to date for. Only a touched block's can be set.
  int summarized(int layer, int id) const { return touched(layer, id) ? layers_[layer]->blocks[id].summarized : 0; }
  void set_summarized(int layer, int id, int tokens) { layers_[layer]->blocks[id].summarized = tokens; }

  // Declares that blocks are about to be written. Throws MemoryError if the machine cannot hold the new ones.
  void touch(int layer, std::span<const int32_t> ids);

  bool has_rows(int layer) const { return !layers_[layer]->blocks.empty(); }

  // Makes blocks read as zeros in every layer.
  void erase(std::span<const int32_t> ids) { forget(ids, true); }

  // Counted references, for sequences that do not bring their own block table.
  int allocate();
  int duplicate(int id);  // copies rows and summaries
  void retain(int id) { ++references_[id]; }
  void release(std::span<const int32_t> ids);
  bool shared(int id) const { return references_[id] > 1; }

  // How many more blocks `allocate` can give.
  int free_blocks() const { return static_cast<int>(capacity - std::ssize(references_) + std::ssize(free_)); }

  // The GPU maps this store's pages, so a block that is freed keeps its own.
  void keep_pages() { keep_pages_ = true; }

  // Gives the system those pages, and those of free blocks' summaries. The GPU must have unmapped them.
  void release_free_pages();
  bool holds_free_pages() const { return holds_free_pages_; }

  int64_t bytes() const;

 private:
  // Whether a block has been written in one layer, and how many of its tokens are summarized.
  struct BlockState {
    bool touched = false;
    int32_t summarized = 0;
  };

  // One layer's memory, and the state of its blocks.
  struct Layer {
    Layer(int64_t row_bytes, int64_t summary_bytes) : rows(row_bytes, true), summaries(summary_bytes, false) {}
    Arena rows, summaries;
    std::vector<BlockState> blocks;
  };

  void forget(std::span<const int32_t> ids, bool zero);
  bool touched(int layer, int id) const {
    return id < std::ssize(layers_[layer]->blocks) && layers_[layer]->blocks[id].touched;
  }
  int64_t bytes_per_block() const { return block_bytes_ + layout.kv_heads * summary_bytes; }

  const int64_t block_bytes_;
  std::vector<std::unique_ptr<Layer>> layers_;
  std::vector<int32_t> references_;
  std::set<int32_t> free_;  // lowest first, so that a sequence's blocks tend to be adjacent
  int64_t touched_ = 0, unchecked_bytes_ = 0;
  bool keep_pages_ = false, holds_free_pages_ = false;
};

}  // namespace skv
