// What the kernels of one decode step share.
#pragma once

#include "base/sketch_layout.h"
#include "cuda/common.cuh"
#include "cuda/decoder.h"

namespace skv::cuda {

// Selection splits each ranking's tiles into this many parts, and ranks 16-bit keys in two rounds.
constexpr int kParts = 32;
constexpr int kFineBins = 32;
constexpr int kCoarseBins = 65536 / kFineBins;
// The scan splits each head's tiles into this many.
constexpr int kScanParts = 64;
// Warps that share one query head's resident rows.
constexpr int kRowParts = 16;

// A sequence's step, worked out once from its length.
struct Frame {
  Note note;
  int low, high;  // candidates lie in [low, high)
  int tiles;      // to scan
};

struct Counters {
  uint32_t ticket;    // of the latest ring
  uint32_t arrivals;  // thread blocks that have finished their part of the mailbox
  uint32_t gave_up;
};

// Views of the workspace. All are per sequence first.
struct Workspace {
  Counters* counters;
  Frame* frames;
  float* queries;      // [q_heads][dim], scaled and padded
  float* partials;     // [q_heads][kRowParts][dim + 2]: weighted values, peak, total
  float2* masses;      // [q_heads][kScanParts]: peak and total of the estimates, in base 2
  int32_t* coarse;     // [rankings][kCoarseBins]; zero between steps
  int32_t* fine;       // [rankings][kParts][kFineBins + 1]: the cut's coarse bin in detail, then all above it
  int2* cuts;          // [rankings]: that bin, and how many of its keys win
  int32_t* nominated;  // [rankings][room]
  int64_t bytes;
};

struct Context {
  Plan plan;
  StepArguments step;
  Workspace work;
};

// Every thread block of a launch calls this after its last write to the mailbox. The last one rings.
__device__ inline void ring_when_all_arrive(const Context& c) {
  __threadfence_system();
  __syncthreads();
  Counters& counters = *c.work.counters;
  if (threadIdx.x > 0 || atomicAdd(&counters.arrivals, 1) + 1 < gridDim.x * gridDim.y * gridDim.z) return;
  counters.arrivals = 0;
  __threadfence_system();
  *static_cast<volatile uint32_t*>(&c.plan.mailbox.bell->rung) = ++counters.ticket;
}

// Scans the sketch, writes the candidates to the mailbox, and rings.
void nominate(cudaStream_t stream, const Context& context);

}  // namespace skv::cuda
