// A step's last kernel: merging the partial results, and counting the new tokens.
#include "cuda/encode.cuh"
#include "cuda/hot.cuh"
#include "cuda/mass.cuh"
#include "cuda/token.cuh"

namespace skv::cuda {
namespace {

__device__ float2 block_sums(float x, float y) {
  __shared__ float2 sums[kMaxDim / kWarp];
  const float2 own{warp_sum(x), warp_sum(y)};
  if (threadIdx.x % kWarp == 0) sums[threadIdx.x / kWarp] = own;
  __syncthreads();
  float2 all{};
  for (int warp = 0; warp < blockDim.x / kWarp; ++warp) all.x += sums[warp].x, all.y += sums[warp].y;
  return all;
}

// Adds a sample's halves to one channel's `sum`, and to the `total`.
__device__ void add_sample(int head_dim, float weight, float2 sums, float2 totals, float& sum, float& total) {
  const bool real = threadIdx.x < head_dim;
  const float even = real ? sums.x - totals.x / total * sum : 0, odd = real ? sums.y - totals.y / total * sum : 0;
  const float2 pulls = block_sums(even * odd, (even + odd) * (even + odd));
  const float factor = sample_factor(weight, (totals.x + totals.y) / total, pulls.x, pulls.y);
  sum += factor * (sums.x + sums.y), total += factor * (totals.x + totals.y);
}

// What a query head's learned sink adds to a softmax's total, beside a peak in base 2.
__device__ float sink_weight(const StepContext& c, int head, float peak) {
  const Tensor& sinks = c.step.sinks;
  return sinks.data ? exp2f(get(sinks, 0, head, 0, 1) * kLog2e - peak) : 0;
}

// Makes the new token's row hot if the whole sequence fits, so that no later step has to ask the CPU for it.
__device__ void keep_hot(const StepContext& c, int b, int head, int past) {
  const Layout& layout = c.config.layout;
  const HotRows hot(c, b);
  const int which = threadIdx.x / kWarp - 1;  // the first warp has the sequence to commit
  if (layout.transform || past >= hot.capacity() || which < 0 || which > 1) return;
  float x[kRowRegisters] = {};
  SKV_FOR_GROUPS (j, layout.dim())
    x[j] = get(which ? c.step.v : c.step.k, b, head, j * kWarp + threadIdx.x % kWarp, layout.head_dim);
  encode_row(x, which ? layout.v_format : layout.k_format, layout.dim(),
             hot.move_in(head, past) + which * hot_row(layout).value);
}

__device__ void commit(const StepContext& c, int b, int length) {
  c.step.slots[b].progress->length = length;
  HotRows(c, b).end_step(length);
}

// After a failure the device holds tokens from `past` on that the CPU does not, so its rows from there on are invalid.
__device__ void discard(const StepContext& c, int b, int past) {
  if (past < 0) return;
  Progress& progress = *c.step.slots[b].progress;
  progress.sink_end = min(progress.sink_end, past);
  progress.recent_begin = progress.length;
  progress.sketched = c.config.layout.tile_begin(min(progress.sketched, past));
  HotRows(c, b).invalidate();
}

// Merges the partial results, with a thread block per query head. A failed step gives NaN, never an earlier answer.
__global__ void __launch_bounds__(kMaxDim) merge_kernel(const __grid_constant__ StepContext c) {
  await_earlier_kernels();
  const Layout& layout = c.config.layout;
  const int b = blockIdx.y, head = blockIdx.x, row = b * layout.q_heads + head, dim = layout.dim();
  __shared__ float2 masses[kPartials];
  __shared__ int attended[kPartials];
  const StepInfo info = c.work.plans[b].info;
  const int channel = min(static_cast<int>(threadIdx.x), dim - 1), past = info.past;
  const float* partials = c.work.partials + row * kPartials * (dim + 2);
  const int parts = info.chosen > 0 ? kPartials : kRowParts + (c.work.plans[b].blocks > 0 ? kParts : 0);
  float values[kPartials], peak = kNoPeak;
#pragma unroll
  for (int part = 0; part < kPartials; ++part) values[part] = part < parts ? partials[part * (dim + 2) + channel] : 0;
  if (threadIdx.x < kPartials) {
    const float* mass = partials + threadIdx.x * (dim + 2) + dim;
    masses[threadIdx.x] = threadIdx.x < parts ? float2{mass[0], mass[1]} : float2{kNoPeak, 0};
    attended[threadIdx.x] = c.work.attended[row * kPartials + threadIdx.x];
  }
  const Remainder remainder = c.work.plans[b].remainder;
  const bool answered = c.work.counters->answered, gpu_only = c.work.plans[b].gpu_only;
  const float lse = gpu_only ? -INFINITY : c.work.cpu_lse[row] * kLog2e;
  const float theirs = gpu_only ? 0 : c.work.cpu_out[row * layout.head_dim + min(channel, layout.head_dim - 1)];
  __syncthreads();
  for (const float2& mass : masses) peak = fmaxf(peak, mass.x);
  peak = fmaxf(peak, lse);
  float sums[4] = {}, totals[4] = {};  // the sample's halves, the chosen rows, and the resident ones
#pragma unroll
  for (int part = 0; part < kPartials; ++part) {
    const int to = part < kRowParts ? 3 : part < kRowParts + kParts ? 2 : (part - kRowParts - kParts) % 2;
    const float factor = exp2f(masses[part].x - peak);
    totals[to] += factor * masses[part].y;
    sums[to] += factor * values[part];
  }
  if (layout.transform) sums[2] = rotate(sums[2], dim);
  const float other = exp2f(lse - peak);
  float sum = sums[2] + sums[3] + theirs * other, total = totals[2] + totals[3] + other;
  if (remainder.count > 0) {
    if (layout.transform) sums[0] = rotate(sums[0], dim), sums[1] = rotate(sums[1], dim);
    int kept = 0, left = 0;
    for (int part = kRowParts; part < kPartials; ++part) (part < kRowParts + kParts ? kept : left) += attended[part];
    add_sample(layout.head_dim, remainder.weight_beside(kept, left), {sums[0], sums[1]}, {totals[0], totals[1]}, sum,
               total);
  }
  put(c.step.out, b, head, threadIdx.x, layout.head_dim, answered ? sum / (total + sink_weight(c, head, peak)) : NAN);
  if (answered && head < layout.kv_heads) keep_hot(c, b, head, past);
  if (head > 0 || (b + 1) % c.step.tokens != 0) return;
  if (answered) take_sketch(c, b, past);
  if (threadIdx.x == 0) answered ? commit(c, b, past + 1) : discard(c, b, past + 1 - c.step.tokens);
}

}  // namespace

void merge(cudaStream_t stream, const StepContext& c) {
  const Layout& layout = c.config.layout;
  launch(merge_kernel, dim3(layout.q_heads, c.config.batch), channel_threads(layout.dim()), 0, stream, c);
}

}  // namespace skv::cuda
