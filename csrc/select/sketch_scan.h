// Estimating tokens' softmax weights from a few bits of every key (base/sketch_layout.h).
//
// A tile's sketch depends on its keys alone, so blocks that hold one can be shared. A tile is sketched when it is full.
#pragma once

#include "base/sketch_layout.h"
#include "runtime/team.h"
#include "store/query.h"
#include "store/sequence.h"

namespace skv {

// Scans the sketch for a token's queries, and keeps the estimates. Call the methods in the order they stand in.
class SketchScan {
 public:
  static constexpr int kTilesPerItem = 128;

  // A sketched tile that has eligible tokens.
  struct Tile {
    int32_t stored;  // its place among the head's sketches
    int32_t position, tokens;
    Run eligible;  // as offsets in the tile
  };

  // A ranking is shared by `members` KV heads.
  SketchScan(const Layout& layout, int members) : layout_(layout), members_(members) {}

  // Lists the tiles below `sketched` that have eligible tokens.
  void list_tiles(const Sequence& sequence, std::span<const Run> eligible, int sketched);

  // Scans those.
  void scan(Team& team, const Sequence& sequence, int layer, const Query& query);

  // Works out the softmax normalizer of each of a ranking's queries.
  void normalize(int ranking);

  // out[tile * width() + token] = the token's weight, summed over the ranking's queries, for `count` tiles.
  void weigh(int ranking, int first, int count, float* out);

  // Sets the weights of those tiles' ineligible tokens to -1.
  void mask(int first, int count, float* out) const;

  const std::vector<Tile>& tiles() const { return tiles_; }
  int items() const { return static_cast<int>(ceil_div(std::ssize(tiles_), kTilesPerItem)); }
  int width() const { return sketch_width(layout_.block_len); }

 private:
  Estimates estimates(int head, int first_tile);

  const Layout layout_;
  const int members_, group_ = layout_.group();
  std::vector<Tile> tiles_;
  std::vector<float> peaks_, totals_, lse_;
  std::vector<uint32_t> levels_;
};

}  // namespace skv
