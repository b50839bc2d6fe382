// The one cache behind every API: a store, a selector and the attention core, and what can be done with them.
// Callers hold `store().mutex`. A call that throws leaves what is stored as it was.
#pragma once

#include "attention/attender.h"
#include "attention/batch.h"
#include "base/mailbox.h"
#include "runtime/doorbell.h"
#include "select/planner.h"

namespace skv {

// Tensors of a decode step have the batch first, and no token axis.
struct Step {
  int layer = 0;
  View q;     // [batch, q_heads, head_dim]
  View k, v;  // [batch, kv_heads, head_dim]: the token to store first, if any
  View out;   // like q; optional, as are the next two
  View lse;   // float32 [batch, q_heads]
  View mass;  // float32 [batch, q_heads]: the share of dense attention that the selection holds
  Reach reach;
  int index = -1;  // of the generated token; -1 lets the sequence count
  float scale = 1, softcap = 0;

  // When a GPU does part of the step (base/mailbox.h), `out` and `lse` cover only the rest.
  const Note* notes = nullptr;  // [batch]
  View candidates;              // int32 [batch, rankings, room]
  View new_sketch;              // bytes [batch, kv_heads, tile]: filled when the token completes a tile
  Bell* bell = nullptr;         // through which it orders rows
  Clock::duration patience{};
};

class Cache {
 public:
  Cache(const Layout& layout, const SelectorOptions& options, int capacity);

  BlockStore& store() const { return *store_; }
  const Layout& layout() const { return store_->layout; }
  const Selector& selector() const { return planner_.selector(); }
  std::shared_ptr<Sequence> new_sequence(bool own_blocks);

  // Store, select, attend, merge. `origin`, if given, is what `step.mass` is a share of.
  void decode(Team& team, const Batch& batch, const Step& step, const Batch* origin = nullptr);

  // Appends `count` rows of [batch, tokens, kv_heads, head_dim] tensors at each sequence's length. With
  // `in_place` the tensors span whole sequences: the new rows lie at their positions, and earlier rows are filled in.
  void write(Team& team, const Batch& batch, int layer, const View& k, const View& v, int count, bool in_place);

  // Makes room for `count` more rows. With `written` they count as stored: the GPU fills those whole blocks.
  void claim(const Batch& batch, int layer, int count, bool written);

  // Fills the tensors with the rows from `begin` up to each sequence's length.
  void read(Team& team, const Batch& batch, int layer, int begin, const View& k, const View& v);

  // Adds [batch, tokens, q_heads] to the importance of each sequence's tokens, and of `width` more.
  void add_importance(Team& team, const Batch& batch, int layer, const View& scores, int width);

  // These three cover all layers.
  void summarize(Team& team, const Batch& batch);
  void clear_importance(const Batch& batch);
  void clear_blocks(const Batch& batch);

  // The latest decode step's selection, per KV head. It is valid while that step's sequence lives.
  const std::vector<Selection>& selections() const { return planner_.selections(); }

  int max_threads = INT32_MAX;  // that one task may use

 private:
  void store_token(Team& team, const Batch& batch, const Step& step);
  void attend(Team& team, Sequence& sequence, const Step& step, int b);
  void hand_over_sketch(Team& team, const Sequence& sequence, const Step& step, int b);
  void measure(Team& team, const Sequence& dense, const Step& step, int b);

  // Calls body(sequence, length) for each sequence, once all have been checked.
  template <class Body>
  void for_blocks(const Batch& batch, Body body);

  Planner planner_;
  std::shared_ptr<BlockStore> store_;
  const int anchor_num_;
  std::shared_ptr<Importance> table_importance_;
  Attender attender_;
  Query query_;
  std::vector<int> pasts_;
  std::vector<Selection> dense_;
};

}  // namespace skv
