// SKETCH: nominating more tokens than are wanted, from a few bits of every key (base/sketch_layout.h).
//
// A tile's sketch depends on its keys alone, so blocks that hold one can be shared. A tile is sketched when it
// is full; until then its tokens are all candidates.
#pragma once

#include "base/sketch_layout.h"
#include "select/tokens.h"

namespace skv {

// Writes the sketch of one head's keys in the full tile that starts at position `begin`.
void sketch_tile(const Sequence& sequence, int layer, int head, int begin, uint8_t* tile);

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

  void nominate(Team& team, const Request& request) override;
  void list_tiles(const Request& request, int sketched);
  Estimates estimates(int head, int first_tile);
  void scan(Team& team, const Request& request);
  void weigh(Team& team);
  void pick_heaviest(Team& team, int64_t count);

  // One that meets the pool.
  struct Tile {
    int32_t stored;  // its place among the head's sketches
    int32_t position, tokens;
    Run eligible;  // its tokens that are in the pool
  };

  std::vector<Tile> tiles_;
  std::vector<Entrant> stretches_;  // [rankings][items]
  std::vector<float> peaks_, totals_, lse_, weights_;
  std::vector<uint32_t> levels_;
};

}  // namespace skv
