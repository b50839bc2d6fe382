// Choosing whole blocks by their anchors.
//
// BLOCK_MEAN, BLOCK_MAX and QUEST keep summary rows. FIXED and DYNAMIC anchors are stored keys, read in place.
#pragma once

#include "select/selector.h"

namespace skv {

// Scores each block by its anchors, and chooses the best blocks.
class AnchorSelector final : public Selector {
 public:
  using Selector::Selector;

  int unit() const override { return layout_.block_len; }
  int64_t summary_bytes() const override { return summary_rows() * row_bytes(summary_format(), layout_.dim()); }
  void choose(Team& team, const SelectorInput& input, Picks& picks, std::vector<Selection>& selections) override;

 private:
  int summary_rows() const;
  Format summary_format() const { return is_quantized(layout_.k_format) ? Format::FP16 : layout_.k_format; }
  void summarize_block(const Sequence& sequence, int layer, int head, int begin, int from, int to,
                       uint8_t* summary) const override;

  // Each writes one KV head's query group's scores for some blocks to out[g * blocks_.size() + i].
  void score_summaries(const SelectorInput& input, int head, std::span<const int32_t> blocks, float* out) const;
  void score_keys(const SelectorInput& input, int head, std::span<const int32_t> blocks, float* out) const;

  void rank(int ranking, int count, std::vector<int32_t>& chosen) const;

  std::vector<int32_t> blocks_;  // the candidates
  std::vector<float> scores_;    // [q_heads][blocks]
};

}  // namespace skv
