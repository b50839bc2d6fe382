// How much attention each token has had, and the DYNAMIC anchors chosen from that. Allocated on demand.
#pragma once

#include <unordered_map>
#include <vector>

#include "base/layout.h"
#include "base/view.h"
#include "runtime/team.h"

namespace skv {

// Keeps each block's importance and anchors per layer, under a key from `Sequence::importance_key`.
class Importance {
 public:
  Importance(const Layout& layout, int anchor_num);

  // Adds `scores` ([tokens, q_heads]) to the tokens of the blocks named by `keys`, and chooses their anchors anew.
  void add(Team& team, int layer, const std::vector<int32_t>& keys, const View& scores);

  // Zeroes a block's totals, and keeps its anchors.
  void clear(int layer, int key);

  // Drops the importance of a block's tokens from `token` on, which are being replaced.
  void forget(int layer, int key, int token);

  // The block's anchors, [q_heads][anchor_num] offsets in it. Null while it has had no importance.
  const uint16_t* anchors(int layer, int key) const;

  // Its totals, [block_len][q_heads]. Null for zeros.
  const float* totals(int layer, int key) const;

  void set_totals(int layer, int key, std::vector<float> totals) { layers_[layer][key].totals = std::move(totals); }
  void set_anchors(int layer, int key, std::vector<uint16_t> all) { layers_[layer][key].anchors = std::move(all); }

  int anchor_num() const { return anchor_num_; }
  int64_t bytes() const;

 private:
  // One block's importance and anchors in one layer.
  struct Block {
    std::vector<float> totals;  // [block_len][q_heads], or empty for zeros
    std::vector<uint16_t> anchors;
  };

  void choose_anchors(Block& block, int tokens) const;

  Layout layout_;
  int anchor_num_;
  std::vector<std::unordered_map<int32_t, Block>> layers_;
};

}  // namespace skv
