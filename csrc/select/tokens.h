// Choosing single tokens: nominate candidates, score them with their stored keys, and keep the heaviest.
//
// A token's weight is its softmax probability summed over the query heads that share it. Under a budget all KV
// heads compete together, so a head whose attention is spread wide takes what a focused one does not need.
// A sample of the others may be attended too: base/remainder.h.
#pragma once

#include "select/selector.h"
#include "select/top_k.h"

namespace skv {

// Chooses the heaviest single tokens among its candidates. By itself it nominates every token, which is exact top-k.
class TokenSelector : public Selector {
 public:
  TokenSelector(const Layout& layout, const SelectorOptions& options);

  int unit() const override { return 1; }
  void choose(Team& team, const SelectorInput& input, Picks& picks, std::vector<Selection>& selections) override;

 protected:
  // Fills `candidates_` with each ranking's ascending positions, all eligible.
  virtual void nominate(Team& team, const SelectorInput& input);

  std::vector<std::vector<int32_t>> candidates_;

 private:
  // One KV head's exact scores.
  struct Head {
    std::vector<float> scores;  // [group][stride]: the candidates, then `always_`
    std::vector<float> lse;     // [group][items]
    int64_t stride;
  };

  // The sampled tokens of the even or the odd strata, and their indices among the candidates.
  struct SampleHalf {
    std::vector<int32_t> tokens, indices;
  };

  void rescore(Team& team, const SelectorInput& input);
  void weigh(int ranking, int64_t scope_size);
  void find_sample(int ranking, const Remainder& remainder);

  std::vector<int32_t> always_;  // the first and latest tokens, which count towards each head's normalizer
  std::vector<Head> heads_;
  std::vector<std::vector<float>> weights_;
  std::vector<SampleHalf> halves_;  // two for each ranking
  std::vector<TopKSegment> segments_;
  TopK top_k_;
  int items_ = 0;
};

}  // namespace skv
