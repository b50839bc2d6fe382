#include "select/sketch_scan.h"

#include <algorithm>

namespace skv {

void SketchScan::list_tiles(const Sequence& sequence, std::span<const Run> eligible, int sketched) {
  const int block_len = layout_.block_len, tiles_per_block = layout_.tiles();
  const int32_t* table = sequence.table().data();
  tiles_.resize(layout_.tile_index(sketched));
  Tile* next = tiles_.data();
  for (const Run& run : eligible) {
    int block = run.begin / block_len, token = run.begin % block_len / kTile * kTile;
    for (int position; (position = block * block_len + token) < std::min(run.end, sketched);) {
      const int tokens = std::min(kTile, block_len - token);
      *next++ = {table[block] * tiles_per_block + token / kTile,
                 position,
                 tokens,
                 {std::max(0, run.begin - position), std::min(tokens, run.end - position)}};
      if ((token += tokens) == block_len) token = 0, ++block;
    }
  }
  tiles_.resize(next - tiles_.data());
}

Estimates SketchScan::estimates(int head, int first_tile) {
  const int64_t tiles = std::ssize(tiles_), at = head * group_ * tiles + first_tile;
  return {&peaks_[at], &totals_[at], tiles, &levels_[(head * tiles + first_tile) * head_tiles(group_) * width()]};
}

void SketchScan::scan(Team& team, const Sequence& sequence, int layer, const Query& query) {
  const int tiles = static_cast<int>(tiles_.size()), items = this->items();
  const int64_t tile_bytes = sketch_bytes(layout_.dim(), width());
  lse_.resize(layout_.kv_heads * group_);
  peaks_.resize(lse_.size() * tiles);
  totals_.resize(peaks_.size());
  levels_.resize(int64_t{layout_.kv_heads} * head_tiles(group_) * tiles * width());
  team.for_each(layout_.kv_heads * items, [&](int i) {
    const int head = i / items, first = i % items * kTilesPerItem, count = std::min(kTilesPerItem, tiles - first);
    const uint8_t *sketches = sequence.store().summary(layer, 0, head), *list[kTilesPerItem];
    int32_t lengths[kTilesPerItem];
    for (int t = 0; t < count; ++t) {
      list[t] = sketches + tiles_[first + t].stored * tile_bytes;
      lengths[t] = tiles_[first + t].tokens;
    }
    kernels().scan({list, lengths, count, layout_.dim(), width()}, query.plain(head * group_, group_),
                   estimates(head, first));
  });
}

void SketchScan::normalize(int ranking) {
  const int64_t tiles = std::ssize(tiles_), queries = members_ * group_;
  for (int64_t g = ranking * queries; g < (ranking + 1) * queries; ++g) {
    lse_[g] = kernels().log_sum_exp(&peaks_[g * tiles], &totals_[g * tiles], tiles);
  }
}

void SketchScan::weigh(int ranking, int first, int count, float* out) {
  for (int member = 0; member < members_; ++member) {
    const int head = ranking * members_ + member;
    kernels().weigh(estimates(head, first), count, group_, width(), &lse_[head * group_], member > 0, out);
  }
}

void SketchScan::mask(int first, int count, float* out) const {
  for (int t = 0, width = this->width(); t < count; ++t) {
    std::fill_n(out + t * width, tiles_[first + t].eligible.begin, -1.f);
    std::fill(out + t * width + tiles_[first + t].eligible.end, out + (t + 1) * width, -1.f);
  }
}

}  // namespace skv
