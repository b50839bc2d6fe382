// The sink and the latest rows, which the GPU holds in the model's type.
#pragma once

#include "cuda/mass.cuh"

namespace skv::cuda {

// A sequence's resident keys (0) or values (1), as the sink and then the ring buffer.
__device__ inline Tensor resident(const StepContext& c, int b, int which) {
  const Layout& layout = c.config.layout;
  const int64_t row = layout.kv_heads * layout.head_dim;
  const int64_t bytes = (kSinkTokens + c.config.recent) * row * value_bits(c.step.k.format) / 8;
  return {static_cast<uint8_t*>(c.step.slots[b].rows) + which * bytes, c.step.k.format, row, layout.head_dim, 1};
}

__device__ inline int ring_index(const StepContext& c, int position) {
  return kSinkTokens + position % c.config.recent;
}

// A warp keeps a running softmax over every kRowParts-th resident row, for one query head.
__device__ inline void attend_window(const StepContext& c, int b, int head, int part) {
  const Layout& layout = c.config.layout;
  const int lane = threadIdx.x % kWarp, dim = layout.dim(), kv_head = head / layout.group();
  StepInfo info = c.work.plans[b].info;
  if (c.work.plans[b].blocks > 0) info.sink_end = 0;
  const Tensor keys = resident(c, b, 0), values = resident(c, b, 1);
  float q[kRowRegisters], weighted[kRowRegisters] = {}, peak = -1e38f, total = 0;
#pragma unroll
  for (int j = 0; j < kRowRegisters; ++j) {
    q[j] = j * kWarp + lane < dim ? c.work.queries[(b * layout.q_heads + head) * dim + j * kWarp + lane] : 0;
  }
  for (int i = part; i < info.sink_end + info.past + 1 - info.recent_begin; i += kRowParts) {
    const int index = i < info.sink_end ? i : ring_index(c, info.recent_begin + i - info.sink_end);
    float score = 0, value[kRowRegisters];
#pragma unroll
    for (int j = 0; j < kRowRegisters; ++j) {
      score += q[j] * get(keys, index, kv_head, j * kWarp + lane, layout.head_dim);
      value[j] = get(values, index, kv_head, j * kWarp + lane, layout.head_dim);
    }
    score = warp_sum(score);
    if (c.step.softcap != 0) score = tanhf(score / c.step.softcap) * c.step.softcap;
    const float top = fmaxf(peak, score), shrink = expf(peak - top), weight = expf(score - top);
#pragma unroll
    for (int j = 0; j < kRowRegisters; ++j) weighted[j] = weighted[j] * shrink + weight * value[j];
    total = total * shrink + weight;
    peak = top;
  }
  float* out = c.work.partials + ((b * layout.q_heads + head) * kPartials + part) * (dim + 2);
#pragma unroll
  for (int j = 0; j < kRowRegisters; ++j) {
    if (j * kWarp + lane < dim) out[j * kWarp + lane] = weighted[j];
  }
  if (lane == 0) out[dim] = peak * kLog2e, out[dim + 1] = total;
}

}  // namespace skv::cuda
