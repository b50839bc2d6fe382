// The k largest of many weights, by threshold instead of by sorting. Exact; ties go to the earlier entry.
//
// A sample brackets the threshold, one pass keeps the few weights in the bracket, bisection among those finds it,
// and a second pass takes the winners. Every pass is a vector comparison.
#pragma once

#include <span>
#include <vector>

#include "runtime/team.h"

namespace skv {

// A threshold that at least k of the weights reach, and as few more as ties allow; or 0 if there is none.
float reached_by(std::span<const float> weights, int64_t k);

// One ranking's weights in a top-k, and its winners. A scope is the consecutive segments that share one top-k.
class TopKSegment {
 public:
  // Takes the weights, of which negative ones never win, and samples them. `total` is the length of the whole scope.
  // Call it on the thread that made the weights.
  void load(std::span<const float> weights, int64_t total);

  // Ascending indices into this segment.
  std::span<int32_t> winners() { return {indices_.data(), won_}; }

 private:
  friend class TopK;

  void split(float low, float high);
  void take(float cut);

  std::span<const float> weights_;
  std::vector<float> sample_, borderline_;
  std::vector<int32_t> indices_;
  size_t borderline_count_ = 0, won_ = 0;
  int64_t above_ = 0;    // weights above the bracket
  int64_t surplus_ = 0;  // weights at the threshold that lose
};

// Finds the k largest weights of each scope, on a team of threads.
class TopK {
 public:
  // Splits the segments evenly into `scopes` scopes, and finds the k largest of each.
  // `then(i)` runs on the thread that has just found segment i's winners.
  template <class Then>
  void run(Team& team, std::span<TopKSegment> segments, int scopes, int64_t k, Then then) {
    const int count = static_cast<int>(segments.size()), each = count / scopes;
    brackets_.resize(scopes);
    team.for_each(scopes, [&](int c) { brackets_[c] = bracket(segments.subspan(c * each, each), k); });
    team.for_each(count, [&](int i) { segments[i].split(brackets_[i / each].low, brackets_[i / each].high); });
    team.for_each(scopes, [&](int c) { brackets_[c].low = cut(segments.subspan(c * each, each), k, brackets_[c]); });
    team.for_each(count, [&](int i) {
      segments[i].take(brackets_[i / each].low);
      then(i);
    });
  }

 private:
  // Bounds on a scope's threshold.
  struct Bracket {
    float low, high;  // the threshold is in [low, high)
  };

  static Bracket bracket(std::span<TopKSegment> scope, int64_t k);
  static float cut(std::span<TopKSegment> scope, int64_t k, Bracket bracket);

  std::vector<Bracket> brackets_;
};

}  // namespace skv
