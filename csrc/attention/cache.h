// The KV cache behind every front end.
#pragma once

#include "attention/attender.h"
#include "attention/batch.h"
#include "base/mailbox.h"
#include "runtime/doorbell.h"
#include "select/planner.h"

namespace skv {

// The arguments of one layer's decode step. The tensors' first axis has a token of each sequence, or several
// consecutive tokens of the only one.
struct DecodeArguments {
  int layer = 0;
  View q;     // [batch, q_heads, head_dim]
  View k, v;  // [batch, kv_heads, head_dim]: the token to store first, if any
  View out;   // like q; optional, as are the next two
  View lse;   // float32 [batch, q_heads]
  View mass;  // float32 [batch, q_heads]: the share of dense attention that the selection holds
  SelectionParams params;
  int index = -1;  // of the generated token; -1 lets the sequence count
  float scale = 1, softcap = 0;

  // When a GPU does part of the step (base/mailbox.h), `out` and `lse` cover only the rest.
  const StepInfo* infos = nullptr;  // [batch]
  View candidates;                  // int32 [batch, rankings, max candidates]
  View new_sketch;                  // bytes [batch, kv_heads, tile]: filled when the token completes a tile
  Doorbell* doorbell = nullptr;     // through which the GPU posts its misses
  Clock::duration timeout{};

  int tokens(const Batch& batch) const { return batch.size() == 1 ? static_cast<int>(q.shape[0]) : 1; }
};

// Owns a block store, a selector and the attention core, and runs every operation on them. Callers hold
// `store().mutex`. A call that throws leaves what is stored as it was.
class Cache {
 public:
  Cache(const Layout& layout, const SelectorOptions& options, int capacity);

  BlockStore& store() const { return *store_; }
  const Layout& layout() const { return store_->layout; }
  const Selector& selector() const { return planner_.selector(); }
  std::shared_ptr<Sequence> new_sequence(bool own_blocks);

  // Stores each new token, selects for it, and attends. `step.mass` is a share of dense attention over `origin`, if
  // given.
  void decode(Team& team, const Batch& batch, const DecodeArguments& step, const Batch* origin = nullptr);

  // Appends `count` rows of [batch, tokens, kv_heads, head_dim] tensors at each sequence's length. With
  // `in_place` the tensors span whole sequences: the new rows lie at their positions, and earlier rows are filled in.
  void write(Team& team, const Batch& batch, int layer, const View& k, const View& v, int count, bool in_place);

  // Allocates blocks for `count` more rows. With `written` the rows count as stored, and the caller fills them in.
  void claim(const Batch& batch, int layer, int count, bool written);

  // Fills the tensors with the rows from `begin` up to each sequence's length.
  void read(Team& team, const Batch& batch, int layer, int begin, const View& k, const View& v);

  // Adds [batch, tokens, q_heads] to the importance of each sequence's tokens, and of `width` more.
  void add_importance(Team& team, const Batch& batch, int layer, const View& scores, int width);

  // These three cover all layers.
  void summarize(Team& team, const Batch& batch);
  void clear_importance(const Batch& batch);
  void clear_blocks(const Batch& batch);

  // The latest step's selection, per KV head. It is valid while that step's sequence lives.
  const std::vector<Selection>& selections() const { return planner_.selections(); }

  int max_threads = INT32_MAX;  // that one task may use

 private:
  void store_first_tokens(Team& team, const Batch& batch, const DecodeArguments& step);
  void store_token(Team& team, Sequence& sequence, const DecodeArguments& step, int b, int past);
  void attend(Team& team, Sequence& sequence, const DecodeArguments& step, int b);
  void export_sketch(Team& team, const Sequence& sequence, int layer, const View& out);
  void measure_mass(Team& team, const Sequence& dense, const DecodeArguments& step, int b);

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
