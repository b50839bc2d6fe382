// A step's first kernels: sending the new tokens to the CPU, and planning what each attends.
#include "cuda/hot.cuh"
#include "cuda/receive.cuh"
#include "cuda/token.cuh"
#include "cuda/window.cuh"

namespace skv::cuda {
namespace {

// Thread blocks that go through a sequence's hot rows after a rewind, as after every rejected draft.
constexpr int kRewindBlocks = 16;

// The number of tokens before a sequence's new ones. One out of range is passed on for the CPU to refuse, and is
// harmless here.
__device__ int past_of(const StepContext& c, int b) {
  const StepArguments& step = c.step;
  if (!step.past_tensor) return step.past >= 0 ? step.past : step.slots[b].progress->length;
  const int64_t past = step.past_bytes == 8 ? *static_cast<const volatile int64_t*>(step.past_tensor)
                                            : *static_cast<const volatile int32_t*>(step.past_tensor);
  return static_cast<int>(std::clamp<int64_t>(past, -(1 << 30), 1 << 30));
}

// Returns a sequence's progress once its new tokens are in the ring buffer. `length` is left as it is: other thread
// blocks are reading it, and it grows only once the CPU has stored them.
__device__ Progress with_new_tokens(const StepContext& c, Progress progress, int past) {
  const int end = past + c.step.tokens;
  progress.recent_begin = max(past > progress.length ? past : min(progress.recent_begin, past), end - c.config.recent);
  if (past <= progress.sink_end) progress.sink_end = min(end, kSinkTokens);
  progress.sketched = c.config.layout.tile_begin(min(progress.sketched, past));
  return progress;
}

// Plans the step of a sequence's new token of this number, of which the first follows `stored` others.
__device__ StepPlan plan_step(const StepContext& c, const GraphSlot& slot, Progress progress, int stored, int token) {
  const Layout& layout = c.config.layout;
  const int past = stored + token, length = past + 1;
  if (past < 0) return {{past, 0, past + 1, -1}};
  for (int earlier = stored; earlier < past; ++earlier) {
    if (adds_tile(layout, slot, progress.sketched, earlier)) progress.sketched = earlier + 1;
  }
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
    plan.now = stored + c.step.tokens;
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

// Sends the new tokens to the CPU and plans their steps. Each has a thread block per head of q, k and v. A sequence's
// first also has one for the plans, and some for the hot rows.
__global__ void __launch_bounds__(kMaxDim) post_kernel(const __grid_constant__ StepContext c, bool rings) {
  await_earlier_kernels();
  const Layout& layout = c.config.layout;
  const int b = blockIdx.y, channel = threadIdx.x, heads = layout.q_heads + 2 * layout.kv_heads;
  const int token = b % c.step.tokens, past = past_of(c, b) + token;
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
  } else if (token == 0 && blockIdx.x > heads) {
    const int thread = (blockIdx.x - heads - 1) * blockDim.x + threadIdx.x;
    if (past >= 0) HotRows(c, b).begin_step(layout, past, thread, kRewindBlocks * blockDim.x);
    if (b == 0 && thread == 0 && c.step.gpu_selects) {
      c.work.counters->misses = 0;
      c.config.mailbox.doorbell->staging = c.step.scratch->staging;
    }
  } else if (token == 0) {
    const GraphSlot& slot = c.step.slots[b];
    const Progress progress = past < 0 ? *slot.progress : with_new_tokens(c, *slot.progress, past);
    __syncthreads();
    if (threadIdx.x == 0) *slot.progress = progress;
    if (threadIdx.x < c.step.tokens) {
      const StepPlan plan = plan_step(c, slot, progress, past, threadIdx.x);
      c.work.plans[b + threadIdx.x] = plan;
      c.config.mailbox.infos[b + threadIdx.x] = plan.info;
    }
  }
  if (rings && last_to_arrive(c)) ring_doorbell(c);
}

// For several tokens of one sequence: rings, and if some select from a tile that another completes, waits for its
// sketch.
__global__ void __launch_bounds__(kMaxDim) ring_kernel(const __grid_constant__ StepContext c) {
  await_earlier_kernels();
  if (threadIdx.x == 0) ring_doorbell(c);
  const int past = c.work.plans->info.past;
  if (!spans_tiles(c.config.layout, past, c.step.tokens)) return;
  if (threadIdx.x == 0) {  // after a failure the mailbox has zeros or an earlier tile, which are safe to scan
    ReadyFlag& flag = c.config.mailbox.doorbell->sketched;
    await_cpu(c, &flag);
    flag.ready = 0;
  }
  for (int b = 0; b < c.step.tokens - 1; ++b) take_sketch(c, b, past + b);
}

}  // namespace

void post(cudaStream_t stream, const StepContext& c, bool rings) {
  const Layout& layout = c.config.layout;
  const int threads = channel_threads(layout.dim());
  const dim3 grid(layout.q_heads + 2 * layout.kv_heads + 1 + kRewindBlocks, c.config.batch);
  launch(post_kernel, grid, threads, 0, stream, c, rings && c.step.tokens == 1);
  if (c.step.tokens > 1) launch(ring_kernel, 1, threads, 0, stream, c);
}

}  // namespace skv::cuda
