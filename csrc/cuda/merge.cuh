// What ends a step, for thread blocks that have a thread for each channel.
#pragma once

#include "cuda/mass.cuh"

namespace skv::cuda {

__device__ inline float2 block_sums(float x, float y) {
  __shared__ float2 sums[kMaxDim / kWarp];
  const float2 own{warp_sum(x), warp_sum(y)};
  if (threadIdx.x % kWarp == 0) sums[threadIdx.x / kWarp] = own;
  __syncthreads();
  float2 all{};
  for (int warp = 0; warp < blockDim.x / kWarp; ++warp) all.x += sums[warp].x, all.y += sums[warp].y;
  return all;
}

// Adds a sample's halves to one channel's `sum`, and to the `total`.
__device__ inline void add_sample(int head_dim, float weight, float2 sums, float2 totals, float& sum, float& total) {
  const bool real = threadIdx.x < head_dim;
  const float even = real ? sums.x - totals.x / total * sum : 0, odd = real ? sums.y - totals.y / total * sum : 0;
  const float2 pulls = block_sums(even * odd, (even + odd) * (even + odd));
  const float factor = sample_factor(weight, (totals.x + totals.y) / total, pulls.x, pulls.y);
  sum += factor * (sums.x + sums.y), total += factor * (totals.x + totals.y);
}

// What a query head's learned sink adds to a softmax's total, beside a peak in base 2.
__device__ inline float sink_weight(const StepContext& c, int head, float peak) {
  const Tensor& sinks = c.step.sinks;
  return sinks.data ? exp2f(get(sinks, 0, head, 0, 1) * kLog2e - peak) : 0;
}

// Lengthens a sequence from `past` to `end`, and copies in the sketches of the tiles that this completes.
__device__ inline void commit_tokens(const StepContext& c, int b, int past, int end) {
  const Layout& layout = c.config.layout;
  const GraphSlot& slot = c.step.slots[b];
  const int first = layout.tile_index(past), last = layout.tile_index(end);
  const bool completes =
      slot.sketch && first < last && last <= slot.tiles && slot.progress->sketched == layout.tile_begin(past);
  const int vectors = layout.kv_heads * sketch_bytes(layout.dim(), sketch_width(layout.block_len)) / sizeof(uint4);
  for (int i = threadIdx.x; completes && i < (last - first) * vectors; i += blockDim.x) {
    reinterpret_cast<uint4*>(slot.sketch)[int64_t{first} * vectors + i] =
        __ldcv(reinterpret_cast<const uint4*>(c.config.mailbox.new_sketch) + b * vectors + i);
  }
  __syncthreads();
  if (threadIdx.x > 0) return;
  slot.progress->length = end;
  if (completes) slot.progress->sketched = layout.tile_begin(end);
}

}  // namespace skv::cuda
