#include "select/selector.h"

#include <algorithm>

namespace skv {

void Selector::summarize(Team& team, Sequence& sequence, int layer, int length) {
  if (summary_bytes() == 0) return;
  BlockStore& store = sequence.store();
  const int block_len = layout_.block_len, blocks = static_cast<int>(ceil_div(length, block_len));
  const std::vector<int32_t>& table = sequence.table();
  const auto wanted = [&](int block) { return summarizable(std::min(block_len, length - block * block_len)); };
  stale_.clear();
  for (int block = 0; block < blocks; ++block) {
    if (store.summarized(layer, table[block]) < (block + 1 < blocks ? block_len : wanted(block)))
      stale_.push_back(block);
  }
  if (stale_.empty()) return;
  store.touch(layer, std::span(table).first(blocks));
  team.for_each(static_cast<int>(stale_.size()) * layout_.kv_heads, [&](int i) {
    const int block = stale_[i / layout_.kv_heads], head = i % layout_.kv_heads;
    summarize_block(sequence, layer, head, block * block_len, store.summarized(layer, table[block]), wanted(block),
                    store.summary(layer, table[block], head));
  });
  for (int block : stale_) store.set_summarized(layer, table[block], wanted(block));
}

}  // namespace skv
