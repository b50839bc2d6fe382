// Normalization and rotary embedding, each in one kernel where torch takes eight or more.
#include "cuda/launch.cuh"
#include "cuda/layers.h"

namespace skv::cuda {
namespace {

constexpr int kHeld = 8;  // values that a thread keeps in registers; a row of more than 8,192 is read twice

template <class T>
__global__ void __launch_bounds__(1024) norm_kernel(const NormArguments norm) {
  __shared__ float sums[kWarp];
  const T *x = static_cast<const T*>(norm.x) + int64_t{blockIdx.x} * norm.columns,
          *weight = static_cast<const T*>(norm.weight);
  T* out = static_cast<T*>(norm.out) + int64_t{blockIdx.x} * norm.columns;
  if (!blockIdx.x) prefetch_together(weight, norm.columns * sizeof(T), threadIdx.x, blockDim.x);
  await_earlier_kernels();
  float values[kHeld], weights[kHeld], sum = 0;
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    const int c = threadIdx.x + i * blockDim.x;
    values[i] = c < norm.columns ? float(x[c]) : 0, weights[i] = c < norm.columns ? float(weight[c]) : 0;
  }
  for (const float value : values) sum += value * value;
  for (int c = threadIdx.x + kHeld * blockDim.x; c < norm.columns; c += blockDim.x) sum += float(x[c]) * float(x[c]);
  sum = warp_sum(sum);
  if (threadIdx.x % kWarp == 0) sums[threadIdx.x / kWarp] = sum;
  __syncthreads();
  sum = warp_sum(threadIdx.x % kWarp < blockDim.x / kWarp ? sums[threadIdx.x % kWarp] : 0);
  const float factor = rsqrtf(sum / norm.columns + norm.epsilon);
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    const int c = threadIdx.x + i * blockDim.x;
    if (c < norm.columns) out[c] = T(values[i] * factor * (norm.offset + weights[i]));
  }
  for (int c = threadIdx.x + kHeld * blockDim.x; c < norm.columns; c += blockDim.x) {
    out[c] = T(float(x[c]) * factor * (norm.offset + float(weight[c])));
  }
}

constexpr int kRotaryWarps = 4;

// A warp takes one head of one token.
template <class T>
__global__ void __launch_bounds__(kRotaryWarps* kWarp) rotary_kernel(const __grid_constant__ RotaryArguments rope) {
  const int b = blockIdx.x / rope.tokens, token = blockIdx.x % rope.tokens, half = rope.rotary / 2;
  const int any = blockIdx.y * kRotaryWarps + threadIdx.x / kWarp, which = any >= rope.heads[0];
  const int head = any - which * rope.heads[0];
  const auto at = [&](const HeadTensor& tensor, int own) {
    return static_cast<T*>(tensor.data) + tensor.row(b, own, token);
  };
  await_earlier_kernels();
  if (head >= rope.heads[which]) return;
  const T *x = at(rope.in[which], head), *cos = at(rope.cos, 0), *sin = at(rope.sin, 0);
  T* out = at(rope.out[which], head);
#pragma unroll 2
  for (int c = threadIdx.x % kWarp; c < half; c += kWarp) {
    const float low = x[c], high = x[c + half];
    out[c] = T(low * float(cos[c]) - high * float(sin[c]));
    out[c + half] = T(high * float(cos[c + half]) + low * float(sin[c + half]));
  }
  for (int c = rope.rotary + threadIdx.x % kWarp; c < rope.head_dim; c += kWarp) out[c] = x[c];
}

}  // namespace

void rms_norm(Stream stream, const NormArguments& norm) {
  const auto kernel = for_type(norm.format, []<class T>(T) { return norm_kernel<T>; });
  const int threads = std::min<int>(1024, round_up(ceil_div(norm.columns, kHeld), kWarp));
  launch(kernel, dim3(norm.rows), threads, 0, stream_of(stream), norm);
}

void rotary(Stream stream, const RotaryArguments& rope) {
  const auto kernel = for_type(rope.format, []<class T>(T) { return rotary_kernel<T>; });
  const dim3 grid(rope.batch * rope.tokens, ceil_div(rope.heads[0] + rope.heads[1], kRotaryWarps));
  launch(kernel, grid, kRotaryWarps * kWarp, 0, stream_of(stream), rope);
}

}  // namespace skv::cuda
