// Memory for selection, which grows with the batch and the longest sequence. Kernels read this description from
// the device, so that a captured graph survives the growth. python/sparse_kv/gpu/scratch.py owns the memory.
#pragma once

#include "base/hot_row.h"
#include "base/mailbox.h"
#include "base/sketch_layout.h"

namespace skv::cuda {

// Hands out arrays one after another from a buffer. With a base of 0 it only measures their size.
struct BumpAllocator {
  uintptr_t base;
  int64_t bytes = 0;

  template <class T>
  void take(T*& view, int64_t count) {
    view = reinterpret_cast<T*>(base + bytes);
    bytes += round_up(count * sizeof(T), 256);
  }
};

// A missed row, and the candidate that it is for.
struct Miss {
  MissedRow row;
  int32_t candidate;
};

// Where a candidate's row comes from. A shared row is fetched for another token of the same sequence, and until it has
// come, its entry in `places` points at that one's entry.
enum class Source : uint8_t { kHot, kFetched, kShared };

// One candidate's scores for the heads of a head tile, in base 2.
struct alignas(16) Scores {
  float of[kHeadTile];
};

// The sizes and addresses of the scratch arrays. Arrays are per sequence first.
struct Scratch {
  int64_t tiles, capacity;  // of the sketch; candidates per ranking, a multiple of 4
  uint32_t* levels;         // [kv_heads][head tiles][tiles][kTile / 2][2]: two tokens of two heads in a word
  float* peaks;             // [kv_heads][head tiles][tiles][kHeadTile], in base 2
  uint16_t* keys;           // [rankings][tiles][kTile]; 0 for a token that may not be chosen
  int32_t* nominated;       // [rankings][capacity]: ascending positions
  uint16_t* exact_keys;     // [rankings][capacity]
  int32_t* chosen;          // [rankings][capacity]: each candidate's position if it is attended, or else -1
  int32_t* sampled;         // [rankings][capacity]: per stratum, the candidate that is its token
  const uint8_t** places;   // [kv_heads][capacity]: where its row lies
  Source* sources;          // [kv_heads][capacity]
  Scores* scores;           // [kv_heads][head tiles][capacity]
  // [kv_heads][tiles * kTile], once for the batch: 1 + the index in `places` of the first token's candidate that missed
  // a row. It is zero between steps.
  int32_t* askers;
  Miss* misses;
  uint8_t* overflow;  // for each miss, in case it finds no place among the hot rows
  StagingBuffer staging;

  SKV_METHOD int32_t* asker(int kv_head, int position) const {
    return position < tiles * kTile ? askers + kv_head * tiles * kTile + position : nullptr;
  }
};

inline Scratch allocate_scratch(const Layout& layout, int64_t batch, int64_t rankings, int64_t tiles, int64_t capacity,
                                BumpAllocator& device, BumpAllocator& host) {
  Scratch scratch{tiles, capacity};
  const int64_t candidates = batch * rankings * capacity, rows = batch * layout.kv_heads * capacity;
  device.take(scratch.chosen, candidates);  // first, where Python looks for it
  device.take(scratch.nominated, candidates);
  const int64_t scans = batch * layout.kv_heads * head_tiles(layout.group()) * tiles;
  device.take(scratch.levels, scans * kTile);
  device.take(scratch.peaks, scans * kHeadTile);
  device.take(scratch.keys, batch * rankings * tiles * kTile);
  device.take(scratch.exact_keys, candidates);
  device.take(scratch.sampled, candidates);
  device.take(scratch.places, rows);
  device.take(scratch.sources, rows);
  device.take(scratch.scores, rows * head_tiles(layout.group()));
  device.take(scratch.askers, batch > 1 ? layout.kv_heads * tiles * kTile : 0);
  device.take(scratch.misses, rows);
  device.take(scratch.overflow, rows * hot_row(layout).bytes);
  host.take(scratch.staging.ready_flags, ceil_div(rows, kGatherChunk));
  host.take(scratch.staging.missed, rows);
  host.take(scratch.staging.rows, rows * hot_row(layout).bytes);
  return scratch;
}

}  // namespace skv::cuda
