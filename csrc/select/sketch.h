// SKETCH: nominating more tokens than are wanted, from their estimated weights. Tokens whose tile has no sketch yet are
// all candidates.
#pragma once

#include "select/sketch_scan.h"
#include "select/tokens.h"

namespace skv {

// Nominates candidates by scanning the sketch, for TokenSelector to rescore.
class SketchSelector final : public TokenSelector {
 public:
  SketchSelector(const Layout& layout, const SelectorOptions& options)
      : TokenSelector(layout, options), scan_(layout, heads_per_ranking()) {}

  int64_t summary_bytes() const override { return layout_.tiles() * tile_bytes(); }

 private:
  int width() const { return scan_.width(); }
  int64_t tile_bytes() const { return sketch_bytes(layout_.dim(), width()); }
  int summarizable(int tokens) const override { return tokens == layout_.block_len ? tokens : tokens / kTile * kTile; }
  void summarize_block(const Sequence& sequence, int layer, int head, int begin, int from, int to,
                       uint8_t* summary) const override;

  void nominate(Team& team, const SelectorInput& input) override;
  void take_gpu_candidates(int ranking, const GpuCandidates& given, int length);
  void weigh(int ranking, int first, int count, float* out);
  float guess_floor(int ranking, int64_t wanted);
  void shortlist(int ranking, int item, float floor);
  void pick_heaviest(Team& team, int64_t wanted);

  // The tokens of some tiles that reach a floor.
  struct alignas(64) Shortlist {
    std::vector<int32_t> positions;
    std::vector<float> weights;

    void clear() { positions.clear(), weights.clear(); }
    void add(const int32_t* more_positions, const float* more_weights, int64_t count) {
      positions.insert(positions.end(), more_positions, more_positions + count);
      weights.insert(weights.end(), more_weights, more_weights + count);
    }
  };

  // One ranking's working memory.
  struct Ranking {
    float floor;
    std::vector<Shortlist> shortlists;
    Shortlist all;
    TopKSegment segment;
    TopK top_k;

    int64_t join();  // concatenates the shortlists into `all`, and returns its size
  };

  Remainder remainder_;
  SketchScan scan_;
  std::vector<Ranking> rankings_;
};

}  // namespace skv
