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

// A warp keeps a running softmax over every kRowParts-th resident row, for one query head. The rows are of type T, and
// have up to `Held` channels a lane. Several are loaded at once, since each load waits for memory.
template <class T, int Held>
__device__ void attend_window(const StepContext& c, int b, int head, int part) {
  constexpr int kAtOnce = 20 / Held;
  const Layout& layout = c.config.layout;
  const int lane = threadIdx.x % kWarp, dim = layout.dim(), head_dim = layout.head_dim;
  StepInfo info = c.work.plans[b].info;
  if (c.work.plans[b].blocks > 0) info.sink_end = 0;
  const int count = info.sink_end + info.past + 1 - info.recent_begin, own = head / layout.group() * head_dim;
  const T *keys = static_cast<const T*>(resident(c, b, 0).data),
          *values = static_cast<const T*>(resident(c, b, 1).data);
  float q[Held], weighted[Held] = {}, peak = -1e38f, total = 0;
#pragma unroll
  for (int j = 0; j < Held; ++j) {
    q[j] = j * kWarp + lane < head_dim ? c.work.queries[(b * layout.q_heads + head) * dim + j * kWarp + lane] : 0;
  }
  for (int first = part; first < count; first += kAtOnce * kRowParts) {
    T k[kAtOnce][Held], v[kAtOnce][Held];
#pragma unroll
    for (int n = 0; n < kAtOnce; ++n) {
      const int i = min(first + n * kRowParts, count - 1);
      const int index = i < info.sink_end ? i : ring_index(c, info.recent_begin + i - info.sink_end);
#pragma unroll
      for (int j = 0; j < Held; ++j) {
        const int at = index * layout.kv_heads * head_dim + own + min(j * kWarp + lane, head_dim - 1);
        k[n][j] = keys[at], v[n][j] = values[at];
      }
    }
#pragma unroll
    for (int n = 0; n < kAtOnce; ++n) {
      if (first + n * kRowParts >= count) break;
      float score = 0;
#pragma unroll
      for (int j = 0; j < Held; ++j) score += q[j] * float(k[n][j]);
      score = warp_sum(score);
      if (c.step.softcap != 0) score = tanhf(score / c.step.softcap) * c.step.softcap;
      const float top = fmaxf(peak, score), shrink = expf(peak - top), weight = expf(score - top);
#pragma unroll
      for (int j = 0; j < Held; ++j) weighted[j] = weighted[j] * shrink + weight * float(v[n][j]);
      total = total * shrink + weight;
      peak = top;
    }
  }
  float* out = c.work.partials + ((b * layout.q_heads + head) * kPartials + part) * (dim + 2);
#pragma unroll
  for (int j = 0; j < Held; ++j) {
    if (j * kWarp + lane < dim) out[j * kWarp + lane] = j * kWarp + lane < head_dim ? weighted[j] : 0;
  }
  if (lane == 0) out[dim] = peak * kLog2e, out[dim + 1] = total;
}

__device__ inline void attend_window(const StepContext& c, int b, int head, int part) {
  const auto of_type = [&]<class T>(T) {
    const int dim = c.config.layout.dim();
    dim <= 4 * kWarp   ? attend_window<T, 4>(c, b, head, part)
    : dim <= 8 * kWarp ? attend_window<T, 8>(c, b, head, part)
                       : attend_window<T, kRowRegisters>(c, b, head, part);
  };
  const Format format = c.step.k.format;
  format == Format::BF16 ? of_type(__nv_bfloat16{}) : format == Format::FP16 ? of_type(__half{}) : of_type(0.f);
}

}  // namespace skv::cuda
