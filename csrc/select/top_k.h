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

// One stretch of a contest's weights.
class Entrant {
 public:
  // Negative weights never win. `total` is the length of the whole contest. Call it where the weights were made.
  void enter(std::span<const float> weights, int64_t total);

  // Ascending indices into this stretch.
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

class TopK {
 public:
  // The entrants form `contests` contests of equal numbers, and each finds its own k largest.
  // `then(i)` runs on the thread that has just found entrant i's winners.
  template <class Then>
  void run(Team& team, std::span<Entrant> entrants, int contests, int64_t k, Then then) {
    const int count = static_cast<int>(entrants.size()), each = count / contests;
    brackets_.resize(contests);
    team.for_each(contests, [&](int c) { brackets_[c] = bracket(entrants.subspan(c * each, each), k); });
    team.for_each(count, [&](int i) { entrants[i].split(brackets_[i / each].low, brackets_[i / each].high); });
    team.for_each(contests, [&](int c) { brackets_[c].low = cut(entrants.subspan(c * each, each), k, brackets_[c]); });
    team.for_each(count, [&](int i) {
      entrants[i].take(brackets_[i / each].low);
      then(i);
    });
  }

 private:
  struct Bracket {
    float low, high;  // the threshold is in [low, high)
  };

  static Bracket bracket(std::span<Entrant> contest, int64_t k);
  static float cut(std::span<Entrant> contest, int64_t k, Bracket bracket);

  std::vector<Bracket> brackets_;
};

}  // namespace skv
