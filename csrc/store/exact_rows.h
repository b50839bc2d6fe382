// Float16 copies of a sequence's first and latest rows in one layer, read in place of the transformed ones.
//
// The sink draws most of the attention and the latest tokens much of the rest, so their rounding matters most.
// The copies also let a tile that was filled token by token be encoded again about its true mean. Blocks stay
// complete without them: after a rewind, rows that have left the ring are read from their blocks.
#pragma once

#include <algorithm>
#include <vector>

#include "base/layout.h"
#include "base/selection_params.h"

namespace skv {

// Holds the sink's rows, and a ring buffer of the latest tile's worth.
class ExactRows {
 public:
  // Positions [0, sink_end()) and [recent_begin(), length) are held.
  int sink_end() const { return sink_end_; }
  int recent_begin() const { return rows_.empty() ? INT32_MAX : begin_; }

  // A key row, then a value row.
  const uint8_t* row(int head, int position) const { return rows_.data() + offset(head, position); }
  uint8_t* row(int head, int position) { return rows_.data() + offset(head, position); }

  // Whether every row from `begin` up to `end` is held.
  bool holds(int begin, int end) const { return begin >= recent_begin() && end <= end_; }

  // Makes room for the rows of [begin, end), which replace all from `begin` on. Only held ones need writing.
  void extend(const Layout& layout, int begin, int end) {
    hold(layout, begin <= sink_end_ ? std::min(end, kSinkTokens) : sink_end_,
         std::max(begin > end_ ? begin : std::min(begin_, begin), end - kTile), end);
  }

  // Declares which rows are held.
  void hold(const Layout& layout, int sink_end, int begin, int end) {
    pair_bytes_ = 2 * row_bytes(Format::FP16, layout.dim());
    rows_.resize(int64_t{layout.kv_heads} * (kSinkTokens + kTile) * pair_bytes_);
    sink_end_ = sink_end;
    begin_ = begin;
    end_ = end;
  }

  void truncate(int length) {
    sink_end_ = std::min(sink_end_, length);
    begin_ = std::min(begin_, length);
    end_ = std::min(end_, length);
  }

  int64_t bytes() const { return static_cast<int64_t>(rows_.size()); }

 private:
  int64_t offset(int head, int position) const {
    const int slot = position < kSinkTokens ? position : kSinkTokens + position % kTile;
    return (int64_t{head} * (kSinkTokens + kTile) + slot) * pair_bytes_;
  }

  std::vector<uint8_t> rows_;
  int pair_bytes_ = 0, sink_end_ = 0, begin_ = 0, end_ = 0;
};

}  // namespace skv
