// What the GPU and the CPU tell each other during a decode step, in host memory that both can reach.
#pragma once

#include <array>
#include <cstdint>

#include "base/layout.h"

namespace skv {

// Rows per gather chunk, the unit in which the CPU delivers missed rows. The GPU copies each as soon as it is ready.
constexpr int kGatherChunk = 64;

// A row that the GPU needs and does not hold.
struct MissedRow {
  int32_t head;  // sequence * kv_heads + KV head
  int32_t position;
};

// Says that a gather chunk or a tile's sketch has been filled. Each flag has a cache line to itself.
struct ReadyFlag {
  alignas(64) uint32_t ready;  // the CPU sets it, and the GPU clears it
};

// Pinned memory in which the GPU lists its missed rows, and the CPU leaves their bytes (base/hot_row.h).
struct StagingBuffer {
  MissedRow* missed;
  ReadyFlag* ready_flags;  // per gather chunk
  uint8_t* rows;
};

// The flags by which the GPU starts the CPU's part of a step, and learns that it is done. The GPU counts its requests
// in `rung`, and the CPU copies that count to `answered` when it has replied.
struct Doorbell {
  alignas(128) uint32_t rung;
  uint32_t expired;  // the GPU gave up waiting, and will not wait again until the doorbell is reset
  uint64_t posted;   // set once the misses are listed: `rung` in the low half, and their number in the high
  StagingBuffer staging;
  alignas(128) uint32_t answered;
  uint32_t failed;     // the latest answer is void
  ReadyFlag sketched;  // only for a step that `spans_tiles`
};

// Whether some of a sequence's new tokens select from a tile that an earlier one of them completes.
SKV_SHARED bool spans_tiles(const Layout& layout, int past, int tokens) {
  return layout.tile_index(past) != layout.tile_index(past + tokens - 1);
}

// What the GPU tells the CPU about one new token, chiefly which tokens each of them attends.
struct StepInfo {
  int32_t past;                    // tokens before the new one
  int32_t sink_end, recent_begin;  // the GPU attends positions below the first, and from the second on
  int32_t sketched;                // the GPU nominated among the positions below this; -1 if it did not
  int32_t candidates;              // how many, per ranking
  int32_t chosen;                  // tokens per KV head that the GPU chooses and attends itself, or 0
  int32_t rescored;                // its candidates then: the nominated, and those that have no sketch yet
};

// The names of those words, in order, by which Python reads them.
constexpr std::array kStepInfoFields{"past",       "sink_end", "recent_begin", "sketched",
                                     "candidates", "chosen",   "rescored"};
static_assert(kStepInfoFields.size() * sizeof(int32_t) == sizeof(StepInfo));

}  // namespace skv
