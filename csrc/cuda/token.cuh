// What a step's first and last kernels share. Their thread blocks have a thread for each channel.
#pragma once

#include "cuda/step.cuh"

namespace skv::cuda {

// Kernels::rotate, with a thread of the block for each channel.
__device__ inline float rotate(float x, int dim) {
  __shared__ float row[kMaxDim];
  const int span = dim & -dim;
  for (int step = 1; step < span; step *= 2) {
    __syncthreads();
    row[threadIdx.x] = x;
    __syncthreads();
    x = row[threadIdx.x ^ step] + (threadIdx.x & step ? -x : x);
  }
  return x / sqrtf(span);
}

// Whether the token after `past` completes the tile that follows those `sketched`, and the sketch has room for it.
__device__ inline bool adds_tile(const Layout& layout, const GraphSlot& slot, int sketched, int past) {
  const int tile = layout.tile_index(past);
  return slot.sketch && tile < layout.tile_index(past + 1) && tile < slot.tiles && sketched == layout.tile_begin(past);
}

// Copies in the CPU's sketch of any tile that row `b`'s token adds.
__device__ inline void take_sketch(const StepContext& c, int b, int past) {
  const Layout& layout = c.config.layout;
  const GraphSlot& slot = c.step.slots[b];
  if (!__syncthreads_and(adds_tile(layout, slot, slot.progress->sketched, past))) return;
  const int vectors = layout.kv_heads * sketch_bytes(layout.dim(), sketch_width(layout.block_len)) / sizeof(uint4);
  for (int i = threadIdx.x; i < vectors; i += blockDim.x) {
    reinterpret_cast<uint4*>(slot.sketch)[int64_t{layout.tile_index(past)} * vectors + i] =
        __ldcv(reinterpret_cast<const uint4*>(c.config.mailbox.new_sketch) + b * vectors + i);
  }
  if (threadIdx.x == 0) slot.progress->sketched = past + 1;
  __syncthreads();
}

}  // namespace skv::cuda
