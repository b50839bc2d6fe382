// Scoring and attending positions of one KV head: the one place where positions become rows for the kernels.
// It hides block tables, the key transform and the exact rows from selectors and from the decode step.
#pragma once

#include <span>

#include "store/query.h"
#include "store/sequence.h"

namespace skv {

// Runs the kernels on given positions of one KV head, for the query heads that share it.
class HeadRows {
 public:
  static constexpr int kMaxPositions = 2048;   // per call
  using Positions = std::span<const int32_t>;  // ascending

  HeadRows(const Sequence& sequence, int layer, int head, const Query& query);

  // Narrows the queries from the whole group to one of them.
  HeadRows member(int index) const;

  // out[g * stride + i] is the group's head g's score for positions[i]. Any number of positions.
  void score(Positions positions, float* out, int64_t stride) const;

  // Adds positions to `state`. `scores`, if not null, holds their scores as [heads][positions.size()].
  void attend(Positions positions, const float* scores, const SoftmaxState& state) const;

 private:
  // What the visited rows are for.
  enum class Use { kScore, kAttend, kAttendScored };

  template <class Visit>
  void visit(Positions positions, Use use, Visit body) const;
  void add_means(Positions positions, bool interleaved, RowList& rows) const;

  const Sequence& sequence_;
  const Layout& layout_;
  const Query& query_;
  int layer_, head_, first_query_, queries_;
};

}  // namespace skv
