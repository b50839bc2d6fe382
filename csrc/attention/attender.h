// The attention core: a step's queries over each KV head's selection, split over threads and merged.
#pragma once

#include <atomic>
#include <vector>

#include "runtime/team.h"
#include "store/query.h"
#include "store/sequence.h"

namespace skv {

// Attends a step's queries over a selection. Threads take work items, and their softmax states are merged.
class Attender {
 public:
  explicit Attender(const Layout& layout);

  // `out` is [q_heads, head_dim] and may be null. An empty selection gives zeros, and an lse of minus infinity.
  // With `same_factors`, samples count as they did in the call before.
  void attend(Team& team, const Sequence& sequence, int layer, const Query& query,
              const std::vector<Selection>& selections, const View& out, bool same_factors = false);

  // The latest call's log-sum-exp per query head.
  const std::vector<float>& lse() const { return lse_; }
  // The same, with each sampled token counted once.
  const std::vector<float>& plain_lse() const { return plain_lse_; }

  // How many rows a thread takes at once, with `left` rows of its share to go.
  static int64_t item_rows(int64_t left);

 private:
  // A work item: `count` entries of one KV head's picked tokens or sample half, or with a null `part`, of its runs.
  struct Item {
    int head;
    const Scored* part;
    int64_t first, count;
  };

  void split(const std::vector<Selection>& selections, int threads);
  int64_t state_floats() const { return round_up(group_ * (layout_.dim() + 2), 16); }
  SoftmaxState state_of(int item);
  void merge(int head, const Selection& selection, bool same_factors, const View& out);

  const Layout layout_;
  const int group_ = layout_.group();
  std::vector<Item> items_;
  std::vector<int> first_item_;  // per head, and one past the last
  std::vector<std::atomic<int>> unfinished_;
  std::vector<float> states_, lse_, plain_lse_, factors_;
};

}  // namespace skv
