// What a sequence keeps on the device for one layer. GpuSequenceState (python/sparse_kv/gpu/state.py) owns the memory.
#pragma once

#include <cstdint>

namespace skv::cuda {

// Which of a sequence's tokens the device holds: the rows of [0, sink_end) and [recent_begin, length), and the sketch
// of the full tiles below `sketched`. All are positions. The CPU holds everything, so any of these may fall short.
struct Progress {
  int32_t length, recent_begin, sink_end, sketched;
};

// Hot rows (cuda/hot.cuh) lie in one buffer of 32-bit words, zero at first:
//
//   header[kHotHeader]                 the length after the latest step
//   tags[kv_heads][sets][kHotWays]     a row's position plus one, or 0
//   stamps[kv_heads][sets][kHotWays]   the length when it was last a candidate
//   the rows, in the same order (base/hot_row.h)
constexpr int kHotWays = 16, kHotHeader = 16;

// The addresses of one sequence's buffers for one layer. Kernels read them from the device, so that a captured graph
// survives the buffers' growth, and can serve another sequence.
struct GraphSlot {
  Progress* progress;
  void* rows;       // [2][sink + recent][kv_heads][head_dim], in the model's type; the recent ones form a ring buffer
  uint8_t* sketch;  // [tiles][kv_heads][bytes]
  int64_t tiles;
  int32_t* hot;
  int64_t hot_sets;
  // For dense attention, the first blocks may lie among the engine's (python/sparse_kv/engine/offload.py).
  const int32_t* block_table;  // how many do, then the place of each; or null
  const uint8_t* blocks[2];    // keys and values, [places][block_len][kv_heads][head_dim] in the model's type
};

}  // namespace skv::cuda
