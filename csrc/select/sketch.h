// SKETCH: nominating more tokens than are wanted, from a few bits of every key (base/sketch_layout.h).
//
// A tile's sketch depends on its keys alone, so blocks that hold one can be shared. A tile is sketched when it
// is full; until then its tokens are all candidates.
#pragma once

#include "base/sketch_layout.h"
#include "select/tokens.h"

namespace skv {

// Nominates candidates by scanning the sketch, for TokenSelector to rescore.
class SketchSelector final : public TokenSelector {
 public:
  using TokenSelector::TokenSelector;

  int64_t summary_bytes() const override { return layout_.tiles() * tile_bytes(); }

 private:
  int width() const { return sketch_width(layout_.block_len); }
  int64_t tile_bytes() const { return sketch_bytes(layout_.dim(), width()); }
  int summarizable(int tokens) const override { return tokens == layout_.block_len ? tokens : tokens / kTile * kTile; }
  void summarize_block(const Sequence& sequence, int layer, int head, int begin, int from, int to,
                       uint8_t* summary) const override;

  void nominate(Team& team, const SelectorInput& input) override;
  void take_gpu_candidates(int ranking, const GpuCandidates& given, int length);
  void list_tiles(const SelectorInput& input, int sketched);
  Estimates estimates(int head, int first_tile);
  void scan(Team& team, const SelectorInput& input);
  void weigh(int ranking, int first, int count, float* out);
  float guess_floor(int ranking, int64_t wanted);
  void shortlist(int ranking, int item, float floor);
  void pick_heaviest(Team& team, int64_t wanted);

  // A sketched tile that has eligible tokens.
  struct EligibleTile {
    int32_t stored;  // its place among the head's sketches
    int32_t position, tokens;
    Run eligible;  // as offsets in the tile
  };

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
  std::vector<EligibleTile> tiles_;
  std::vector<Ranking> rankings_;
  std::vector<float> peaks_, totals_, lse_;
  std::vector<uint32_t> levels_;
};

}  // namespace skv
