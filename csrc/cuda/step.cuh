// What the kernels of one step share.
#pragma once

#include "base/remainder.h"
#include "base/sketch_layout.h"
#include "cuda/decoder.h"
#include "cuda/launch.cuh"

namespace skv::cuda {

// Selection splits each ranking into this many parts, and ranks 16-bit keys in two rounds.
constexpr int kParts = 32;
constexpr int kFineBins = 32;
constexpr int kCoarseBins = 65536 / kFineBins;
// The scan splits each head tile's tokens into at most this many: `scan_parts`.
constexpr int kMaxScanParts = 2 * kParts;
constexpr int kScanWarps = 8;
// Warps that share one query head's resident rows.
constexpr int kRowParts = 16;
// Thread blocks that share the sample's strata in turn, so that each has a part of one half.
constexpr int kSampleParts = 16;
// Partial results per query head: of the resident rows, of the chosen ones, then of the sample.
constexpr int kPartials = kRowParts + kParts + kSampleParts;

// The scan's thread blocks per head tile: enough to fill a large GPU once. A second wave would repeat their slow start.
SKV_SHARED int scan_parts(const Layout& layout) {
  return layout.kv_heads * head_tiles(layout.group()) >= 8 ? kParts : kMaxScanParts;
}

// What the kernels do for one token, worked out once from its length.
struct StepPlan {
  StepInfo info;
  int low, high;  // the sketch nominates in [low, high)
  int tiles;      // to scan
  Remainder remainder;
  // Only where the GPU selects:
  int hot_end;         // rows from here on may still change, and are not kept hot
  bool shared_budget;  // one top-k spans all rankings
  bool gpu_only;       // the CPU has nothing to attend
  int blocks;          // that a dense step attends where they lie. They stand in for the sink.
  int now;             // the sequence's length after all its tokens, with which they stamp the hot rows
};

// The device's side of the exchange with the CPU.
struct Counters {
  uint32_t ticket;    // the doorbell's latest count
  uint32_t arrivals;  // thread blocks that have finished their part of the mailbox
  uint32_t gave_up, answered;
  int32_t misses;
};

// Views of the workspace. All are per sequence first.
struct Workspace {
  Counters* counters;
  StepPlan* plans;
  float *queries, *rotated;  // [q_heads][dim], scaled and padded; the second as the stored keys are
  float* partials;           // [q_heads][kPartials][dim + 2]: weighted values, peak in base 2, total
  int32_t* attended;         // [q_heads][kPartials]: the rows of each part of the chosen ones and of the sample
  float *cpu_out, *cpu_lse;  // copies of the mailbox's
  float2* masses;            // [q_heads][kMaxScanParts]: peak in base 2, and total
  int32_t* coarse;           // [rankings][kCoarseBins]; zero between uses
  int32_t* fine;             // [rankings][kFineBins]: the cut's coarse bin in detail
  int32_t* reaching;         // [rankings][kParts][kFineBins + 1]: keys that reach each of those, and the next bin
  int2* cuts;                // [rankings]: that bin, and how many of its keys win
};

inline Workspace allocate_workspace(const DecoderConfig& config, BumpAllocator& memory) {
  const int64_t heads = config.batch * config.layout.q_heads, rankings = config.batch * config.rankings;
  Workspace work{};
  memory.take(work.counters, 1);
  memory.take(work.plans, config.batch);
  memory.take(work.queries, heads * config.layout.dim());
  memory.take(work.rotated, heads * config.layout.dim());
  memory.take(work.partials, heads * kPartials * (config.layout.dim() + 2));
  memory.take(work.attended, heads * kPartials);
  memory.take(work.cpu_out, heads * config.layout.head_dim);
  memory.take(work.cpu_lse, heads);
  memory.take(work.masses, heads * kMaxScanParts);
  memory.take(work.coarse, rankings * kCoarseBins);
  memory.take(work.fine, rankings * kFineBins);
  memory.take(work.reaching, rankings * kParts * (kFineBins + 1));
  memory.take(work.cuts, rankings);
  return work;
}

// Everything that a step's kernels take as their argument.
struct StepContext {
  DecoderConfig config;
  StepArguments step;
  Workspace work;
};

// Every thread block of a launch calls this after its last write to the mailbox. It is true for one thread, once
// all those writes have arrived. Waiting for the bus takes microseconds, so a thread block says if it `wrote` any.
__device__ inline bool last_to_arrive(const StepContext& c, bool wrote = true) {
  __syncthreads();
  if (threadIdx.x > 0) return false;
  wrote ? __threadfence_system() : __threadfence();  // covers what the barrier has ordered before it
  Counters& counters = *c.work.counters;
  if (atomicAdd(&counters.arrivals, 1) + 1 < gridDim.x * gridDim.y * gridDim.z) return false;
  counters.arrivals = 0;
  __threadfence();
  return true;
}

// Releases the writes that this thread has seen to the CPU, ahead of its store to the doorbell.
__device__ inline void release_to_cpu() { asm volatile("fence.acq_rel.sys;" ::: "memory"); }

__device__ inline void ring_doorbell(const StepContext& c) {
  release_to_cpu();
  *static_cast<volatile uint32_t*>(&c.config.mailbox.doorbell->rung) = ++c.work.counters->ticket;
}

// Up to four query heads that share a KV head.
struct HeadTile {
  // `tile` counts over the sequence's KV heads.
  __device__ HeadTile(const StepContext& c, int b, int tile) : b(b) {
    const Layout& layout = c.config.layout;
    const int each = head_tiles(layout.group()), skipped = tile % each * kHeadTile;
    kv_head = tile / each;
    index = b * layout.kv_heads * each + tile;
    first = b * layout.q_heads + kv_head * layout.group() + skipped;
    count = min(kHeadTile, layout.group() - skipped);
  }
  // The head tile of this thread block, in a `head_tile_grid`.
  __device__ explicit HeadTile(const StepContext& c) : HeadTile(c, blockIdx.z, blockIdx.y) {}

  int b, kv_head, index, first, count;  // `index` and `first` count over the batch
};

inline dim3 head_tile_grid(const DecoderConfig& config, int parts) {
  return dim3(parts, config.layout.kv_heads * head_tiles(config.layout.group()), config.batch);
}

// The ranking of a thread block whose grid is: parts, rankings, sequences. It counts over the batch.
__device__ inline int own_ranking() { return blockIdx.z * gridDim.y + blockIdx.y; }

// These launch a step's kernels, in this order.
void post(cudaStream_t stream, const StepContext& context,
          bool rings);  // always rings for several tokens of one sequence
void scan(cudaStream_t stream, const StepContext& context, bool rings);
void nominate(cudaStream_t stream, const StepContext& context);  // ends by ringing, or by posting the misses
void fetch(cudaStream_t stream, const StepContext& context);     // waits for the missed rows, and scores the hot rows
void rescore(cudaStream_t stream, const StepContext& context);
void attend_chosen(cudaStream_t stream, const StepContext& context);
void attend_blocks(cudaStream_t stream, const StepContext& context);  // for a dense step, in place of the last two
void merge(cudaStream_t stream, const StepContext& context);

}  // namespace skv::cuda
