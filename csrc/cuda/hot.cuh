// The hot rows of one sequence and layer: a set-associative cache of the rows that were candidates lately.
//
// A hot row holds the same bytes as the host's, and sums run in the candidates' order, so no result depends on
// what happens to be hot.
#pragma once

#include "cuda/rows.cuh"
#include "cuda/step.cuh"

namespace skv::cuda {

// Looks up, inserts and invalidates one sequence's hot rows. Each set evicts its least recently used row.
class HotRows {
 public:
  __device__ HotRows(const Layout& layout, int32_t* buffer, int sets)
      : sets_(sets),
        places_(int64_t{layout.kv_heads} * sets_ * kHotWays),
        bytes_(hot_row(layout).bytes),
        header_(buffer),
        tags_(header_ + kHotHeader) {}
  __device__ HotRows(const StepContext& c, int b)
      : HotRows(c.config.layout, c.step.slots[b].hot, static_cast<int>(c.step.slots[b].hot_sets)) {}

  // How many consecutive positions have homes of their own.
  __device__ int capacity() const { return sets_ * kHotWays; }

  // Returns a row's home, which it takes from whatever was there. A row may then be held twice, with the same bytes.
  __device__ uint8_t* move_in(int head, int position) const {
    const int64_t place = set_of(head, position) + position / sets_ % kHotWays;
    tags_[place] = position + 1, stamps()[place] = 1;
    return row(place);
  }

  // Notes that rows up to this length have moved in, so that a rewind drops them.
  __device__ void cover(int length) const { *header_ = max(*header_, length); }

  // Returns a row and marks it as used, or null on a miss. `now` is the sequence's length.
  __device__ const uint8_t* find(int head, int position, int now) const {
    const int64_t place = place_of(head, position);
    if (place < 0) return nullptr;
    stamps()[place] = now;
    return row(place);
  }

  // The same between steps, with no mark.
  __device__ const uint8_t* peek(int head, int position) const {
    const int64_t place = *header_ == kInvalid ? -1 : place_of(head, position);
    return place < 0 ? nullptr : row(place);
  }

  // Returns the place for a new row, or null if this step uses the whole set. Call it only once every `find` is done.
  __device__ uint8_t* claim(int head, int position, int now) const {
    if (sets_ == 0) return nullptr;
    const int64_t first = set_of(head, position);
    for (;;) {
      int way = 0, oldest = now;
      int4 fours[kHotWays / 4];
#pragma unroll
      for (int i = 0; i < kHotWays / 4; ++i) fours[i] = __ldcv(reinterpret_cast<const int4*>(stamps() + first) + i);
#pragma unroll
      for (int i = 0; i < kHotWays; ++i) {
        const int4& four = fours[i / 4];
        const int stamp = i % 4 == 0 ? four.x : i % 4 == 1 ? four.y : i % 4 == 2 ? four.z : four.w;
        if (stamp < oldest) way = i, oldest = stamp;
      }
      __threadfence_block();  // so that another turn reads them again
      if (oldest == now) return nullptr;
      if (atomicCAS(&stamps()[first + way], oldest, now) != oldest) continue;
      tags_[first + way] = position + 1;
      return row(first + way);
    }
  }

  // Drops the rows that a rewind or a failure has made stale. So many `threads` call it as a step begins.
  __device__ void begin_step(const Layout& layout, int past, int thread, int threads) const {
    if (sets_ == 0) return;
    const int last = *header_, kept = last == kInvalid ? 0 : layout.tile_begin(past);
    if (last <= past) return;
    // Every rejected draft comes here, so several loads are in flight at once.
    constexpr int kAtOnce = 4;
    int4 *all_tags = reinterpret_cast<int4*>(tags_), *all_stamps = reinterpret_cast<int4*>(stamps());
    const auto rewind = [&](int& tag, int& stamp) {
      if (tag > kept) tag = 0;
      stamp = tag > 0 ? min(stamp, past) : 0;
    };
    for (int64_t first = thread; first < places_ / 4; first += kAtOnce * threads) {
      int4 tags[kAtOnce], used[kAtOnce];
#pragma unroll
      for (int j = 0; j < kAtOnce; ++j) {
        if (const int64_t i = first + j * threads; i < places_ / 4) tags[j] = all_tags[i], used[j] = all_stamps[i];
      }
#pragma unroll
      for (int j = 0; j < kAtOnce; ++j) {
        const int64_t i = first + j * threads;
        if (i >= places_ / 4) break;
        rewind(tags[j].x, used[j].x), rewind(tags[j].y, used[j].y);
        rewind(tags[j].z, used[j].z), rewind(tags[j].w, used[j].w);
        all_tags[i] = tags[j], all_stamps[i] = used[j];
      }
    }
  }

  __device__ void end_step(int length) const {
    if (sets_ > 0) *header_ = length;
  }

  // Makes the next step drop every row. A failed step has claimed places for rows that never came.
  __device__ void invalidate() const {
    if (sets_ > 0) *header_ = kInvalid;
  }

 private:
  static constexpr int kInvalid = INT32_MAX;

  // Each stretch of `sets_` positions fills every set once, and a way's stretches all do so alike, so any run of
  // `capacity` positions fits exactly. The ways start at sets that follow the golden ratio, so that tokens at a regular
  // distance do not meet in one.
  __device__ int64_t set_of(int head, uint32_t position) const {
    const uint32_t sets = sets_, set = position % sets + __umulhi(position / sets % kHotWays * 0x9e3779b9u, sets);
    return (int64_t{head} * sets + (set < sets ? set : set - sets)) * kHotWays;
  }
  __device__ int64_t place_of(int head, int position) const {
    if (sets_ == 0) return -1;
    const int64_t first = set_of(head, position);
    int way = -1;
#pragma unroll
    for (int i = 0; i < kHotWays; i += 4) {
      const int4 four = *reinterpret_cast<const int4*>(tags_ + first + i);
      const int tag = position + 1;
      way = four.x == tag ? i : four.y == tag ? i + 1 : four.z == tag ? i + 2 : four.w == tag ? i + 3 : way;
    }
    return way < 0 ? -1 : first + way;
  }
  __device__ int32_t* stamps() const { return tags_ + places_; }
  __device__ uint8_t* row(int64_t place) const {
    return reinterpret_cast<uint8_t*>(stamps() + places_) + place * bytes_;
  }

  int sets_;
  int64_t places_;
  int bytes_;
  int32_t *header_, *tags_;
};

}  // namespace skv::cuda
