// Launches a decode step's kernels, and holds the first and the last: posting the token, and merging the results.
#include "cuda/encode.cuh"
#include "cuda/hot.cuh"
#include "cuda/merge.cuh"
#include "cuda/window.cuh"

namespace skv::cuda {
namespace {

// Kernels::rotate, with a thread of the block for each channel.
__device__ float rotate(float x, int dim) {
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

// The number of tokens before the new one. One out of range is passed on for the CPU to refuse, and is harmless here.
__device__ int past_of(const StepContext& c, int b) {
  const StepArguments& step = c.step;
  if (!step.past_tensor) return step.past >= 0 ? step.past : step.slots[b].progress->length;
  const int64_t past = step.past_bytes == 8 ? *static_cast<const volatile int64_t*>(step.past_tensor)
                                            : *static_cast<const volatile int32_t*>(step.past_tensor);
  return static_cast<int>(std::clamp<int64_t>(past, -(1 << 30), 1 << 30));
}

// Plans one sequence's step, and updates its progress for the new token. `length` is left as it is: other thread blocks
// are reading it, and it grows only once the CPU has stored the token.
__device__ StepPlan plan_step(const StepContext& c, int b, int past) {
  const Layout& layout = c.config.layout;
  const GraphSlot& slot = c.step.slots[b];
  Progress& progress = *slot.progress;
  if (past < 0) return {{past, 0, past + 1, -1}};
  const int length = past + 1;
  progress.recent_begin =
      max(past > progress.length ? past : min(progress.recent_begin, past), length - c.config.recent);
  if (past <= progress.sink_end) progress.sink_end = min(length, kSinkTokens);
  progress.sketched = layout.tile_begin(min(progress.sketched, past));

  const AttendRange range = attend_range(c.step.params, layout.block_len, c.config.unit, length);
  const int recent_begin = max(progress.recent_begin, range.window_begin);
  StepPlan plan{{past, min(min(progress.sink_end, range.sink_end), recent_begin), recent_begin, -1},
                range.sink_end,
                min(range.window_begin, progress.sketched)};
  if (c.step.paged && slot.block_table && (plan.blocks = min(*slot.block_table, past / layout.block_len)) > 0) {
    plan.info.sink_end = plan.blocks * layout.block_len;
    plan.info.recent_begin = max(recent_begin, plan.info.sink_end);
    plan.gpu_only = plan.info.recent_begin == plan.info.sink_end;
  }
  if (c.config.max_candidates == 0 || range.tokens == 0) return plan;
  const int wanted = std::min<int64_t>(candidates_for(range), max(0, plan.high - plan.low));
  const int total = wanted + range.window_begin - max(plan.low, plan.high);
  // Whatever does not fit, the CPU selects from its own sketch.
  if (c.step.gpu_selects) {
    if (total > c.step.scratch->capacity || total <= range.tokens) return plan;
    plan.info.chosen = range.tokens;
    plan.info.rescored = total;
    plan.hot_end = layout.transform ? min(progress.sketched, length - kTile) : past;
    plan.shared_budget = range.has_budget;
    plan.gpu_only = plan.info.sink_end == range.sink_end && recent_begin == range.window_begin;
  } else {
    if (wanted > std::min<int64_t>(c.config.max_candidates, c.step.scratch->capacity)) return plan;
    plan.info.sketched = progress.sketched;
  }
  plan.info.candidates = wanted;
  plan.remainder = remainder_of(c.step.params, range);
  plan.tiles = wanted > 0 ? layout.tile_index(plan.high - 1) + 1 : 0;
  return plan;
}

// Sends the new token to the CPU and plans the step. There is a thread block per head of q, k and v, one for the plan
// and one for the hot rows.
__global__ void __launch_bounds__(kMaxDim) post_kernel(const __grid_constant__ StepContext c, bool rings) {
  await_earlier_kernels();
  const Layout& layout = c.config.layout;
  const int b = blockIdx.y, channel = threadIdx.x, heads = layout.q_heads + 2 * layout.kv_heads, past = past_of(c, b);
  if (blockIdx.x < heads) {
    const int kv = static_cast<int>(blockIdx.x) - layout.q_heads, which = kv / layout.kv_heads;
    const int head = kv < 0 ? blockIdx.x : kv % layout.kv_heads;
    const float x = get(kv < 0 ? c.step.q : which ? c.step.v : c.step.k, b, head, channel, layout.head_dim);
    if (channel < layout.head_dim) c.config.mailbox.token[(b * heads + blockIdx.x) * layout.head_dim + channel] = x;
    if (kv < 0) {
      const float scaled = x * c.step.scale, rotated = layout.transform ? rotate(scaled, layout.dim()) : scaled;
      const int at = (b * layout.q_heads + head) * layout.dim() + channel;
      if (channel < layout.dim()) c.work.queries[at] = scaled, c.work.rotated[at] = rotated;
    } else if (past >= 0) {
      put(resident(c, b, which), ring_index(c, past), head, channel, layout.head_dim, x);
      if (past < kSinkTokens) put(resident(c, b, which), past, head, channel, layout.head_dim, x);
    }
  } else if (blockIdx.x > heads) {
    if (past >= 0) HotRows(c, b).begin_step(layout, past);
    if (b == 0 && threadIdx.x == 0 && c.step.gpu_selects) {
      c.work.counters->misses = 0;
      c.config.mailbox.doorbell->staging = c.step.scratch->staging;
    }
  } else if (threadIdx.x == 0) {
    const StepPlan plan = plan_step(c, b, past);
    c.work.plans[b] = plan;
    c.config.mailbox.infos[b] = plan.info;
  }
  if (rings && last_to_arrive(c)) ring_doorbell(c);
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
  if (head > 0) return;
  if (answered) return commit_tokens(c, b, past, past + 1);
  // The ring buffer now holds a token that the CPU does not, so its rows from there on are invalid.
  Progress& progress = *c.step.slots[b].progress;
  if (threadIdx.x == 0 && past >= 0) {
    progress.sink_end = min(progress.sink_end, past);
    progress.recent_begin = progress.length;
    HotRows(c, b).invalidate();
  }
}

}  // namespace

int64_t workspace_bytes(const DecoderConfig& config) {
  BumpAllocator memory{0};
  allocate_workspace(config, memory);
  return memory.bytes;
}

void decode_step(Stream stream_handle, const DecoderConfig& config, const StepArguments& arguments) {
  const cudaStream_t stream = stream_of(stream_handle);
  const Layout& layout = config.layout;
  BumpAllocator memory{reinterpret_cast<uintptr_t>(arguments.workspace)};
  StepContext c{config, arguments, allocate_workspace(config, memory)};
  const SelectionParams& params = arguments.params;
  const bool scans = config.max_candidates > 0 &&
                     (params.budget != SelectionParams::kUnlimited || params.top_blocks != SelectionParams::kUnlimited);
  c.step.gpu_selects &= scans;
  c.step.paged &= !scans && params.sliding == 0;
  const int threads = channel_threads(layout.dim());
  const dim3 post_grid(layout.q_heads + 2 * layout.kv_heads + 2, config.batch);
  launch(post_kernel, post_grid, threads, 0, stream, c, !scans);
  if (scans) {
    scan(stream, c, c.step.gpu_selects);
    nominate(stream, c);
  }
  fetch(stream, c);
  if (c.step.gpu_selects) {
    rescore(stream, c);
    attend_chosen(stream, c);
  }
  if (c.step.paged) attend_blocks(stream, c);
  launch(merge_kernel, dim3(layout.q_heads, config.batch), threads, 0, stream, c);
}

}  // namespace skv::cuda
