#include "base/delta_rule.h"
#include "cuda/elementwise.h"
#include "cuda/launch.cuh"

namespace skv::cuda {
namespace {

constexpr int kThreads = 256, kProductThreads = 1024;

// The grid is: stretches of columns, rows.
__global__ void __launch_bounds__(kThreads) elementwise_kernel(const __grid_constant__ ElementwiseArguments e) {
  const int column = blockIdx.x * kThreads + threadIdx.x, row = blockIdx.y;
  if (e.operation == Operation::kGather && column < e.columns) prefetch(static_cast<const int64_t*>(e.b) + column);
  await_earlier_kernels();
  if (column >= e.columns) return;
  const int64_t source = e.operation == Operation::kGather ? static_cast<const int64_t*>(e.b)[column] : column;
  float x = load_value(e.a, e.format, row * e.a_stride + source);
  switch (e.operation) {
    case Operation::kAdd: x += load_value(e.b, e.format, row * e.b_stride + column); break;
    case Operation::kMultiply: x *= load_value(e.b, e.format, row * e.b_stride + column); break;
    case Operation::kSilu: x /= 1 + expf(-x); break;
    case Operation::kSigmoid: x = sigmoid(x); break;
    case Operation::kGather: break;
  }
  store_value(e.out, e.format, int64_t{row} * e.columns + column, x);
}

// The grid is: the matrix's rows, tokens. So a token's sums do not depend on the others.
template <Format F>
__global__ void __launch_bounds__(kProductThreads)
    multiply_small_kernel(const void* matrix, int columns, const void* x, void* out) {
  __shared__ float sums[kProductThreads / kWarp];
  const int bytes = columns * value_bits(F) / 8;
  prefetch_together(static_cast<const uint8_t*>(matrix) + blockIdx.x * bytes, bytes, threadIdx.x, kProductThreads);
  await_earlier_kernels();
  float sum = 0;
#pragma unroll 8
  for (int c = threadIdx.x; c < columns; c += kProductThreads) {
    sum += load_value(matrix, F, blockIdx.x * columns + c) * load_value(x, F, blockIdx.y * columns + c);
  }
  sum = warp_sum(sum);
  if (threadIdx.x % kWarp == 0) sums[threadIdx.x / kWarp] = sum;
  __syncthreads();
  static_assert(kProductThreads == kWarp * kWarp);
  sum = warp_sum(sums[threadIdx.x % kWarp]);
  if (threadIdx.x == 0) store_value(out, F, blockIdx.y * gridDim.x + blockIdx.x, sum);
}

}  // namespace

void elementwise(Stream stream, const ElementwiseArguments& e) {
  launch(elementwise_kernel, dim3(ceil_div(e.columns, kThreads), e.rows), kThreads, 0, stream_of(stream), e);
}

void multiply_small(Stream stream, const void* matrix, int rows, int columns, const void* x, int tokens, void* out,
                    Format format) {
  const auto kernel = format == Format::FP32   ? multiply_small_kernel<Format::FP32>
                      : format == Format::FP16 ? multiply_small_kernel<Format::FP16>
                                               : multiply_small_kernel<Format::BF16>;
  launch(kernel, dim3(rows, tokens), kProductThreads, 0, stream_of(stream), matrix, columns, x, out);
}

}  // namespace skv::cuda
