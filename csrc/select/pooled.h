// Choosing one set of tokens for all the queries of an extend step.
//
// A token's pooled weight is its estimated softmax probability summed over the queries. Every query brings a total of
// one, so a token that matters to a single query outweighs the many that matter a little to all. Nothing is rescored:
// several times a decode step's budget is taken from the sketch, and all of it is attended.
#pragma once

#include "base/remainder.h"
#include "select/sketch_scan.h"
#include "select/top_k.h"

namespace skv {

// Chooses the heaviest tokens by pooled weight, and a sample of the others.
class PooledSelector {
 public:
  PooledSelector(const Layout& layout, bool shared);

  // Sets each selection's single tokens: `wanted` of the `eligible`, which are more than that, and all sketched.
  void choose(Team& team, const Sequence& sequence, int layer, const Query& query, Run eligible, int wanted,
              const Remainder& remainder, std::vector<Selection>& selections);

 private:
  // One ranking's working memory and result.
  struct Ranking {
    std::vector<float> weights;  // [tiles][width]
    std::vector<int32_t> picked, sample[2];
  };

  void pool(Team& team, const Sequence& sequence, int layer, const Query& query);

  const int members_;  // KV heads per ranking
  SketchScan scan_;
  std::vector<Ranking> rankings_;
  std::vector<TopKSegment> segments_;
  TopK top_k_;
};

}  // namespace skv
