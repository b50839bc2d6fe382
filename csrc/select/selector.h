// The one interface behind every way of choosing what to attend.
#pragma once

#include <memory>
#include <vector>

#include "base/remainder.h"
#include "base/selection.h"
#include "runtime/team.h"
#include "store/query.h"
#include "store/sequence.h"

namespace skv {

// EXACT scores every key. It saves nothing, and is the ceiling against which the others are judged.
enum class Anchor : int { BLOCK_MEAN, BLOCK_MAX, QUEST, FIXED, DYNAMIC, SKETCH, EXACT };

// Which selector a cache uses, and how often it selects afresh.
struct SelectorOptions {
  Anchor anchor;
  int anchor_num;
  bool shared;  // one ranking for all heads
  int layer_step, token_step, layer_offset;
};

// Candidates that the GPU found in its own copy of the sketch.
struct GpuCandidates {
  const int32_t* positions = nullptr;  // [rankings][stride], ascending
  int64_t stride = 0;
  int count = 0;
  int sketched = 0;       // the GPU did not scan positions from here on
  bool attended = false;  // the GPU chooses among them and attends them itself
};

// What a selector needs to choose for one sequence and layer.
struct SelectorInput {
  Sequence& sequence;
  int layer;
  const Query& query;
  AttendRange range;
  const std::vector<Run>& eligible;  // to choose from: more than range.tokens, between sink and window
  const GpuCandidates& gpu_candidates;
  Remainder remainder;  // of `range.tokens`; its tokens must be among the candidates
};

// Chooses the blocks or tokens to attend between sink and window, and keeps the block summaries that it needs for that.
class Selector {
 public:
  Selector(const Layout& layout, const SelectorOptions& options) : layout_(layout), options_(options) {}
  virtual ~Selector() = default;

  // Tokens chosen at a time: a block's length, or 1.
  virtual int unit() const = 0;

  // Bytes kept per block and KV head.
  virtual int64_t summary_bytes() const { return 0; }

  // Fills `picks` with each KV head's ascending first positions. It may leave exact scores in `selections`.
  virtual void choose(Team& team, const SelectorInput& input, Picks& picks, std::vector<Selection>& selections) = 0;

  // Brings the summaries of a sequence's first `length` tokens up to date, as far as they are complete.
  void summarize(Team& team, Sequence& sequence, int layer, int length);

 protected:
  // Of a block's first `tokens`, how many a summary can cover.
  virtual int summarizable(int tokens) const { return tokens == layout_.block_len ? tokens : 0; }

  // Writes the summary of the tokens [from, to) of the block that starts at position `begin`.
  virtual void summarize_block(const Sequence&, int /*layer*/, int /*head*/, int /*begin*/, int /*from*/, int /*to*/,
                               uint8_t* /*summary*/) const {}

  // A ranking is one ordering of the tokens, shared by this many KV heads.
  int heads_per_ranking() const { return options_.shared ? layout_.kv_heads : 1; }
  int rankings() const { return layout_.kv_heads / heads_per_ranking(); }

  const Layout layout_;
  const SelectorOptions options_;

 private:
  std::vector<int32_t> stale_;
};

}  // namespace skv
