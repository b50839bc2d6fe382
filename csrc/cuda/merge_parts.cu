// Merging prefill attention over two sets of keys in one pass, where torch takes seven kernels.
#include "cuda/common.cuh"
#include "cuda/layers.h"

namespace skv::cuda {
namespace {

constexpr int kWarps = 4;

// A warp takes one head of one token. The grid is: tokens, heads.
template <class T>
__global__ void __launch_bounds__(kWarps* kWarp) merge_parts_kernel(const __grid_constant__ MergeArguments m) {
  const int token = blockIdx.x, head = blockIdx.y * kWarps + threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  if (head >= m.heads) return;
  float* lse = static_cast<float*>(m.lse.data) + index_of(m.lse, token, head, 0);
  const float before = *lse, own = static_cast<const float*>(m.part_lse.data)[index_of(m.part_lse, token, head, 0)];
  const float top = fmaxf(before, own), kept = expf(before - top), added = expf(own - top);
  __syncwarp();
  if (own == -INFINITY) return;
  if (lane == 0) *lse = top + logf(kept + added);
  const float share = added / (kept + added);
  float* total = static_cast<float*>(m.total.data) + index_of(m.total, token, head, 0);
  const T* part = static_cast<const T*>(m.part.data) + index_of(m.part, token, head, 0);
  constexpr int kAtOnce = 4;
  for (int first = lane; first < m.dim; first += kAtOnce * kWarp) {
    float merged[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int c = min(first + i * kWarp, m.dim - 1);
      merged[i] = total[c * m.total.channel_stride] * (1 - share) + float(part[c * m.part.channel_stride]) * share;
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (const int c = first + i * kWarp; c < m.dim) total[c * m.total.channel_stride] = merged[i];
    }
  }
}

}  // namespace

void merge_parts(Stream stream, const MergeArguments& m) {
  const auto kernel = for_type(m.part.format, []<class T>(T) { return merge_parts_kernel<T>; });
  kernel<<<dim3(m.tokens, ceil_div(m.heads, kWarps)), kWarps * kWarp, 0, stream_of(stream)>>>(m);
  check(cudaGetLastError(), "merging attention");
}

}  // namespace skv::cuda
