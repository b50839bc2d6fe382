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

struct SelectorOptions {
  Anchor anchor;
  int anchor_num;
  bool shared;  // one ranking for all heads
  int layer_step, token_step, layer_offset;
};

// Candidates that the GPU found in its own copy of the sketch.
struct Nominees {
  const int32_t* positions = nullptr;  // [rankings][stride], ascending
  int64_t stride = 0;
  int count = 0;
  int sketched = 0;       // it did not judge positions from here on
  bool attended = false;  // it chooses among them and attends them itself
};

struct Request {
  Sequence& sequence;
  int layer;
  const Query& query;
  Extent extent;
  const std::vector<Run>& pool;  // to choose from: more than extent.tokens, between sink and window
  const Nominees& nominees;
  Remainder remainder;  // of `extent.tokens`; its tokens must be among the candidates
};

class Selector {
 public:
  Selector(const Layout& layout, const SelectorOptions& options) : layout_(layout), options_(options) {}
  virtual ~Selector() = default;

  // Tokens chosen at a time: a block's length, or 1.
  virtual int unit() const = 0;

  // Bytes kept per block and KV head.
  virtual int64_t summary_bytes() const { return 0; }

  // Fills `picks` with each KV head's ascending first positions. It may leave exact scores in `selections`.
  virtual void choose(Team& team, const Request& request, Picks& picks, std::vector<Selection>& selections) = 0;

  // Brings the summaries of a sequence's first `length` tokens up to date, as far as they are complete.
  void summarize(Team& team, Sequence& sequence, int layer, int length);

 protected:
  // Of a block's first `tokens`, how many a summary can cover.
  virtual int summarizable(int tokens) const { return tokens == layout_.block_len ? tokens : 0; }

  // Writes the summary of the tokens [from, to) of the block that starts at position `begin`.
  virtual void summarize_block(const Sequence&, int /*layer*/, int /*head*/, int /*begin*/, int /*from*/, int /*to*/,
                               uint8_t* /*summary*/) const {}

  // KV heads that are ranked together.
  int heads_per_ranking() const { return options_.shared ? layout_.kv_heads : 1; }
  int rankings() const { return layout_.kv_heads / heads_per_ranking(); }

  const Layout layout_;
  const SelectorOptions options_;

 private:
  std::vector<int32_t> stale_;
};

}  // namespace skv
