// Launches an extend step's kernels, and holds the first and the last: posting the tokens, and merging the results.
#include "cuda/extend.cuh"
#include "cuda/extender.h"
#include "cuda/hot.cuh"
#include "cuda/merge.cuh"
#include "cuda/window.cuh"

namespace skv::cuda {
namespace {

// Lays out the workspace, and gives the config the query heads of a pass.
ExtendContext allocate_extend(StepContext& c, int size, BumpAllocator& memory) {
  Layout& layout = c.config.layout;
  // More queries bring thread blocks of their own, and each has a partial result for every part.
  ExtendContext e{.size = size, .group = layout.group(), .parts = std::clamp(512 / size, 4, 16)};
  const int64_t queries = int64_t{size} * layout.q_heads;
  layout.q_heads *= kPassTokens;
  c.work = allocate_workspace(c.config, memory);
  memory.take(e.pass_plans, size / kPassTokens);
  memory.take(e.queries, queries * layout.dim());
  memory.take(e.partials, queries * (e.parts + kOtherParts) * (layout.dim() + 2));
  return e;
}

// Plans the step. Rows of the sink or the window that the device lacks are fetched like the chosen ones.
__device__ StepPlan plan_extend(const StepContext& c, int past, int count) {
  const Layout& layout = c.config.layout;
  Progress& progress = *c.step.slots->progress;
  progress.recent_begin = past > progress.length ? past : min(progress.recent_begin, past);
  progress.sink_end = min(progress.sink_end, past);
  progress.sketched = layout.tile_begin(min(progress.sketched, past));

  const AttendRange range = extend_range(c.step.params, layout.block_len, past, count);
  const int recent_begin = max(progress.recent_begin, range.window_begin);
  StepPlan plan{{past, min(min(progress.sink_end, range.sink_end), recent_begin), recent_begin, -1}};
  plan.low = range.tokens > 0 ? plan.info.sink_end : range.window_begin;
  plan.high = max(plan.low, min(range.window_begin, progress.sketched));
  plan.gpu_only = true;
  const int wanted = min(range.tokens + range.sink_end - plan.info.sink_end, plan.high - plan.low);
  const int total = wanted + recent_begin - plan.high;
  if (total > c.step.scratch->capacity) return plan;  // with no tokens, which the CPU refuses
  plan.info.tokens = count;
  plan.info.candidates = wanted;
  plan.info.chosen = plan.info.rescored = total;
  plan.hot_end = layout.transform ? min(progress.sketched, past + count - kTile) : past;
  plan.tiles = wanted > 0 ? layout.tile_index(plan.high - 1) + 1 : 0;
  if (wanted < plan.high - plan.low) plan.remainder = remainder_of(c.step.params, range);
  return plan;
}

// Sends a token's keys and values to the CPU, and lays out its queries. Those of padding are zero.
__device__ void post_token(const StepContext& c, const ExtendContext& e, int token, bool real) {
  const Layout& layout = c.config.layout;
  const int dim = layout.dim(), head_dim = layout.head_dim, row = 2 * layout.kv_heads * head_dim;
#pragma unroll 4
  for (int i = threadIdx.x; real && i < row; i += blockDim.x) {
    const int head = i / head_dim;
    c.config.mailbox.token[token * row + i] =
        get(head < layout.kv_heads ? c.step.k : c.step.v, token, head % layout.kv_heads, i % head_dim, head_dim);
  }
#pragma unroll 4
  for (int i = threadIdx.x; i < layout.kv_heads * e.group * dim; i += blockDim.x) {
    const int head = i / dim;
    e.query(layout, head / e.group, token * e.group + head % e.group)[i % dim] =
        real ? get(c.step.q, token, head, i % dim, head_dim) * c.step.scale : 0;
  }
}

// There is a thread block per token, one for the plans, and one for the hot rows.
__global__ void __launch_bounds__(kMaxDim)
    post_tokens_kernel(const __grid_constant__ StepContext c, const __grid_constant__ ExtendContext e) {
  await_earlier_kernels();
  const int past = c.step.past >= 0 ? c.step.past : c.step.slots->progress->length;
  const int count = e.real ? min(max(*e.real, 1), e.tokens) : e.tokens;
  if (blockIdx.x < e.size) {
    post_token(c, e, blockIdx.x, blockIdx.x < count);
  } else if (blockIdx.x > e.size) {
    HotRows(c, 0).begin_step(c.config.layout, past);
  } else if (threadIdx.x == 0) {
    StepPlan plan = *c.work.plans = plan_extend(c, past, count);
    *c.config.mailbox.infos = plan.info;
    c.config.mailbox.doorbell->staging = c.step.scratch->staging;
    c.work.counters->misses = 0;
    for (; plan.first_token < e.size; plan.first_token += kPassTokens) {
      if (plan.first_token >= count) plan.tiles = 0;
      e.pass_plans[plan.first_token / kPassTokens] = plan;
    }
  }
  if (last_to_arrive(c)) ring_doorbell(c);
}

// Adds one head of a new token to the sink and the ring buffer. Until now they held rows that the step attends.
__device__ void keep_resident(const StepContext& c, const StepInfo& info, int token, int head) {
  const int position = info.past + token, head_dim = c.config.layout.head_dim;
  for (int which = 0; which < 2; ++which) {
    const float x = get(which ? c.step.v : c.step.k, token, head, threadIdx.x, head_dim);
    const Tensor rows = resident(c, 0, which);
    if (token >= info.tokens - c.config.recent) put(rows, ring_index(c, position), head, threadIdx.x, head_dim, x);
    if (position < kSinkTokens) put(rows, position, head, threadIdx.x, head_dim, x);
  }
}

// Merges the partial results, with a thread block per query head and token. A failed step gives NaN.
__global__ void __launch_bounds__(kMaxDim)
    merge_tokens_kernel(const __grid_constant__ StepContext c, const __grid_constant__ ExtendContext e) {
  await_earlier_kernels();
  const Layout& layout = c.config.layout;
  const int head = blockIdx.x, token = blockIdx.y, dim = layout.dim(), channel = min(int(threadIdx.x), dim - 1);
  const StepInfo info = c.work.plans->info;
  if (!c.work.counters->answered || token >= info.tokens) {
    if (head == 0 && token == 0 && threadIdx.x == 0) HotRows(c, 0).invalidate();
    return put(c.step.out, token, head, threadIdx.x, layout.head_dim, c.work.counters->answered ? 0 : NAN);
  }
  const float* partials = e.partial(layout, head / e.group, token * e.group + head % e.group, 0);
  float peak = kNoPeak, sum = 0, total = 0;
  float2 sampled_sums{}, sampled_totals{};
#pragma unroll 4
  for (int part = 0; part < e.parts + kOtherParts; ++part) peak = fmaxf(peak, partials[part * (dim + 2) + dim]);
#pragma unroll 4
  for (int part = 0; part < e.parts + kOtherParts; ++part) {
    const float* own = partials + part * (dim + 2);
    const float factor = exp2f(own[dim] - peak), value = factor * own[channel], mass = factor * own[dim + 1];
    if (part == e.parts) {
      sampled_sums.x = value, sampled_totals.x = mass;
    } else if (part == e.parts + 1) {
      sampled_sums.y = value, sampled_totals.y = mass;
    } else {
      sum += value, total += mass;
    }
  }
  const Remainder remainder = c.work.plans->remainder;
  if (remainder.count > 0) add_sample(layout.head_dim, remainder.weight, sampled_sums, sampled_totals, sum, total);
  put(c.step.out, token, head, threadIdx.x, layout.head_dim, sum / (total + sink_weight(c, head, peak)));
  if (head < layout.kv_heads) keep_resident(c, info, token, head);
  if (head > 0 || token > 0) return;
  const int end = info.past + info.tokens;
  commit_tokens(c, 0, info.past, end);
  if (threadIdx.x > 0) return;
  Progress& progress = *c.step.slots->progress;
  progress.recent_begin = max(progress.recent_begin, end - c.config.recent);
  if (info.past <= progress.sink_end) progress.sink_end = min(end, kSinkTokens);
}

}  // namespace

int64_t extend_workspace_bytes(const DecoderConfig& config, int size) {
  BumpAllocator memory{0};
  StepContext c{config};
  allocate_extend(c, size, memory);
  return memory.bytes;
}

void extend_step(Stream stream_handle, const DecoderConfig& config, int size, const StepArguments& arguments,
                 int tokens, const int32_t* real) {
  const cudaStream_t stream = stream_of(stream_handle);
  BumpAllocator memory{reinterpret_cast<uintptr_t>(arguments.workspace)};
  StepContext c{config, arguments};
  ExtendContext e = allocate_extend(c, size, memory);
  e.tokens = tokens, e.real = real;
  const int threads = channel_threads(config.layout.dim());
  launch(post_tokens_kernel, size + 2, threads, 0, stream, c, e);
  for (int pass = 0; arguments.params.budget != SelectionParams::kUnlimited && pass * kPassTokens < tokens; ++pass) {
    StepContext own = c;
    own.work.plans = e.pass_plans + pass;
    own.work.queries = e.queries + int64_t{pass} * c.config.layout.q_heads * c.config.layout.dim();
    scan(stream, own, false);
    pool_weights(stream, own);
  }
  emit_heaviest(stream, c);
  fetch_misses(stream, c);
  attend_fetched(stream, c, e);
  launch(merge_tokens_kernel, dim3(config.layout.q_heads, tokens), threads, 0, stream, c, e);
}

}  // namespace skv::cuda
