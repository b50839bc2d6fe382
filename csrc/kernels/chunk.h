// What the kernels over chunks of rows share: tiles of query heads, and prefetching.
#pragma once

#include "base/prefetch.h"
#include "base/sketch_layout.h"
#include "kernels/codec.h"

namespace skv::SKV_ISA {

// Query heads that are served by one walk over a row list.
constexpr int kPassHeads = 2 * kHeadTile;

// Scores or weights, per query head of a pass.
using ChunkScores = float (*)[kChunk];

// Passes a compile-time integer to a generic lambda.
template <int N>
struct Count {
  static constexpr int value = N;
};

// Calls body(first head, Count<heads in the tile>) for each tile of query heads.
template <class Body>
SKV_INLINE void for_head_tiles(int heads, Body body) {
  for (int g = 0; g < heads; g += kHeadTile) {
    switch (heads - g) {
      case 1: body(g, Count<1>{}); break;
      case 2: body(g, Count<2>{}); break;
      case 3: body(g, Count<3>{}); break;
      default: body(g, Count<4>{});
    }
  }
}

// Prefetches later rows, whole and in order, in step with the arithmetic on the present chunk. A burst would fill
// the core's queue of misses and stop it, and a pause would leave memory idle: either way the two times would add.
class RowPrefetcher {
 public:
  // Of each row, the bytes [begin, end). `phases` is how many passes each chunk takes.
  RowPrefetcher(const RowList& list, int begin, int end, int phases)
      : next_(list.rows),
        scattered_(list.scattered),
        begin_(begin),
        bytes_(end - begin),
        per_phase_(kChunk * kRow / phases) {}

  void start_chunk(const uint8_t* const* rows) {
    while (next_ < rows + kDistance) fetch();
    credit_ = 0;
  }

  // The present pass will call `step` so many times.
  void start_phase(int steps) { per_step_ = per_phase_ / steps; }

  __attribute__((always_inline)) void step() {
    for (credit_ += per_step_; credit_ >= kRow; credit_ -= kRow) fetch();
  }

 private:
  static constexpr int kRow = 1024;

  // The next chunk must have arrived whole before this one ends. Further ahead measured slower.
  static constexpr int kDistance = 3 * kChunk / 2;
  // Scattered rows each need a walk of the page tables. Asking early for one line lets those overlap.
  static constexpr int kFurther = 3 * kChunk / 2;
  static_assert(kChunk + kDistance + kFurther <= kRowPadding);

  __attribute__((always_inline)) void fetch() {
    if (scattered_) prefetch(next_[kFurther] + begin_);
    prefetch<Level::kFirst>(*next_++ + begin_, bytes_);
  }

  const uint8_t* const* next_;
  bool scattered_;
  int64_t begin_, bytes_;
  int per_phase_, per_step_ = 0, credit_ = 0;
};

}  // namespace skv::SKV_ISA
