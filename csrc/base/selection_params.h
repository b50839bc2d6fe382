// Which tokens a decode step attends: the sink, the recent window, and how many to choose between them. The CPU and the
// GPU each work this out from the length, so that a captured step stays valid as the sequence grows.
#pragma once

#include <algorithm>

#include "base/format.h"

namespace skv {

// The first tokens, on which models park the attention that they do not need.
constexpr int kSinkTokens = 4;

// The settings that decide a layer's AttendRange. python/sparse_kv/core/options.py has its twin.
struct SelectionParams {
  static constexpr int kUnlimited = -1, kByLength = -2;

  // In blocks, as ktransformers counts. With neither `top_blocks` nor a budget, attention is dense.
  int sink_blocks = 1, local_blocks = 0, top_blocks = kUnlimited;
  // In tokens: the most to attend, sink and window included, and the window (0 for a default). A budget
  // replaces `sink_blocks` and `local_blocks`.
  int budget = kUnlimited, window = 0;
  // The model's own sliding window, which is attended whole and alone. 0 for none.
  int sliding = 0;
  // A policy counts only the blocks before the newest token's, and attends everything while there are at most
  // this many. -1 without a policy.
  int threshold_blocks = -1;
  // A part of the budget goes to a sample of the rest: base/remainder.h.
  bool sampled = false;
};

// What a step attends at one length: [0, sink_end), [window_begin, length), and up to `tokens` chosen between them.
struct AttendRange {
  int sink_end, window_begin, tokens;
  bool has_budget;  // `tokens` comes from a budget, which holds for the mean over KV heads
  int extra = 0;    // of `tokens`, those that enlarge the sample beyond its usual size

  // What the rows that change from query to query are sized by. A sample stands for heavy tokens that the sketch has
  // missed only if the candidates far outnumber those that are kept, so a quarter of the extra places count.
  SKV_METHOD int ranked() const { return tokens - extra + extra / 4; }
};

// Past this many tokens to choose, a place does more in the sample than among the heaviest, until two thirds are extra.
constexpr int kExtraFrom = 1024;

// Below, `unit` is what the selector chooses at a time: a block's length, or 1.

SKV_SHARED int sink_tokens(int unit) { return unit == 1 ? kSinkTokens : unit; }

// The least budget that holds the sink and a window. One of whole blocks reaches up to unit - 1 tokens further.
SKV_SHARED int smallest_budget(int unit, int window) { return sink_tokens(unit) + std::max(window, 1) + unit - 1; }

// The budget when the user gives none: everything up to 1,024 tokens, where sparsity would not pay, and then
// sqrt(32 * length). From 32K to 64K that doubles, since attention spreads, and the rest needs a larger sample.
// Whole blocks are fetched for the one token in them that matters, and need a quarter.
SKV_SHARED int default_budget(int unit, int length) {
  if (length <= 1024) return length;
  int root = 0;  // the largest whose square is too small
  for (int bit = 1 << 18; bit > 0; bit /= 2)
    root += int64_t{root + bit} * (root + bit) < int64_t{32} * length ? bit : 0;
  constexpr int kDoublesFrom = 32768;
  const int64_t grown = int64_t{root + 1} * std::min(std::max(length, +kDoublesFrom), 2 * kDoublesFrom) / kDoublesFrom;
  return std::max(512, unit == 1 ? static_cast<int>(grown) : length / 4);
}

SKV_SHARED int budget_of(const SelectionParams& params, int unit, int length) {
  if (params.budget != SelectionParams::kByLength) return params.budget;
  return default_budget(unit, length) + (params.window > 0 || unit > 128 ? smallest_budget(unit, params.window) : 0);
}

SKV_SHARED AttendRange attend_range(const SelectionParams& params, int block_len, int unit, int length) {
  constexpr int kWindow = 64;
  constexpr AttendRange kDense{0, 0, 0, false};
  if (params.sliding > 0) return {0, std::max(0, length - params.sliding), 0, false};
  const auto tokens_in = [&](int64_t blocks) {
    return static_cast<int>(std::min<int64_t>(blocks * block_len, length));
  };
  AttendRange range{};
  if (params.budget == SelectionParams::kUnlimited) {
    if (params.top_blocks == SelectionParams::kUnlimited || length == 0) return kDense;
    // Even with no local blocks, the newest token's block is attended.
    const int before = (length - 1) / block_len;
    if (before <= params.threshold_blocks) return kDense;
    const int counted = params.threshold_blocks >= 0 ? before : length / block_len;
    const int first_local = std::min(counted - params.local_blocks, before);
    range = {tokens_in(params.sink_blocks), tokens_in(std::max(0, first_local)), tokens_in(params.top_blocks), false};
  } else {
    const int budget = budget_of(params, unit, length);
    if (length <= budget && params.top_blocks == SelectionParams::kUnlimited) return kDense;
    const int sink = sink_tokens(unit), room = budget - smallest_budget(unit, 1) + 1;
    const int window = params.window > 0 ? params.window : std::max(1, std::min({kWindow, budget / 4, room}));
    const int window_begin = std::max(0, length - window) / unit * unit;
    range = {sink, window_begin, std::max(0, budget - sink - (length - window_begin)) / unit * unit, true};
    if (params.top_blocks != SelectionParams::kUnlimited)
      range.tokens = std::min(range.tokens, tokens_in(params.top_blocks));
    if (params.sampled) range.extra = std::max(0, std::min(range.tokens - kExtraFrom, range.tokens / 3 * 2));
  }
  return range.window_begin <= range.sink_end ? kDense : range;
}

}  // namespace skv
