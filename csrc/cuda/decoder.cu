// Posting the token, attending the resident rows, and merging the CPU's answer.
#include "cuda/step.cuh"

namespace skv::cuda {
namespace {

constexpr int kThreads = kMaxDim;
constexpr int kRowWarps = 4;

Workspace carve(const Plan& plan, uint8_t* base) {
  const int64_t heads = plan.batch * plan.layout.q_heads, rankings = plan.batch * plan.rankings;
  Workspace work{};
  const auto take = [&]<class T>(T*& view, int64_t count) {
    view = reinterpret_cast<T*>(reinterpret_cast<uintptr_t>(base) + work.bytes);
    work.bytes += round_up(count * sizeof(T), 256);
  };
  take(work.counters, 1);
  take(work.frames, plan.batch);
  take(work.queries, heads * plan.layout.dim());
  take(work.partials, heads * kRowParts * (plan.layout.dim() + 2));
  take(work.masses, heads * kScanParts);
  take(work.coarse, rankings * kCoarseBins);
  take(work.fine, rankings * kParts * (kFineBins + 1));
  take(work.cuts, rankings);
  take(work.nominated, rankings * plan.room);
  return work;
}

// A sequence's resident keys (0) or values (1), with rows indexed by slot.
__device__ Tensor resident(const Context& c, int b, int which) {
  const Layout& layout = c.plan.layout;
  const int64_t row = layout.kv_heads * layout.head_dim;
  const int64_t bytes = (kSinkTokens + c.plan.recent) * row * value_bits(c.step.k.format) / 8;
  return {static_cast<uint8_t*>(c.step.slots[b].rows) + which * bytes, c.step.k.format, row, layout.head_dim, 1};
}

__device__ int ring_slot(const Context& c, int position) { return kSinkTokens + position % c.plan.recent; }

// A length out of range is passed on for the CPU to refuse, and is otherwise harmless here.
__device__ int past_of(const Context& c, int b) {
  const StepArguments& step = c.step;
  if (!step.past_tensor) return step.past >= 0 ? step.past : step.slots[b].progress->length;
  const int64_t past = step.past_bytes == 8 ? *static_cast<const volatile int64_t*>(step.past_tensor)
                                            : *static_cast<const volatile int32_t*>(step.past_tensor);
  return static_cast<int>(std::clamp<int64_t>(past, -(1 << 30), 1 << 30));
}

// Brings the progress to where it stands with the new token in the ring, but for `length`, which other thread
// blocks are reading and which waits for the CPU to accept the token.
__device__ Frame frame_step(const Context& c, int b, int past) {
  const Layout& layout = c.plan.layout;
  const Slot& slot = c.step.slots[b];
  Progress& held = *slot.progress;
  if (past < 0) return {{past, 0, past + 1, -1, 0}, 0, 0, 0};
  const int length = past + 1;
  held.recent_begin = max(past > held.length ? past : min(held.recent_begin, past), length - c.plan.recent);
  if (past <= held.sink_end) held.sink_end = min(length, kSinkTokens);
  held.sketched = layout.tile_begin(min(held.sketched, past));

  const Extent extent = extent_of(c.step.reach, layout.block_len, c.plan.unit, length);
  const int recent_begin = max(held.recent_begin, extent.window_begin);
  Frame frame{{past, min(min(held.sink_end, extent.sink_end), recent_begin), recent_begin, -1, 0},
              extent.sink_end,
              min(extent.window_begin, held.sketched),
              0};
  const int wanted = min(kCandidatesPerToken * extent.tokens, max(0, frame.high - frame.low));
  if (c.plan.room > 0 && extent.tokens > 0 && wanted <= c.plan.room) {
    frame.note.sketched = held.sketched;
    frame.note.candidates = wanted;
    frame.tiles = wanted > 0 ? layout.tile_index(frame.high - 1) + 1 : 0;
  }
  return frame;
}

// One thread block per head of q, k and v, and one more for the frame.
__global__ void __launch_bounds__(kThreads) post_kernel(const __grid_constant__ Context c, bool ring) {
  const Layout& layout = c.plan.layout;
  const int b = blockIdx.y, channel = threadIdx.x, heads = layout.q_heads + 2 * layout.kv_heads;
  if (blockIdx.x == heads) {
    if (threadIdx.x == 0) {
      c.work.frames[b] = frame_step(c, b, past_of(c, b));
      c.plan.mailbox.notes[b] = c.work.frames[b].note;
    }
  } else if (channel < layout.dim()) {
    const int kv = static_cast<int>(blockIdx.x) - layout.q_heads, which = kv / layout.kv_heads;
    const int head = kv < 0 ? blockIdx.x : kv % layout.kv_heads;
    const float x = get(kv < 0 ? c.step.q : which ? c.step.v : c.step.k, b, head, channel, layout.head_dim);
    if (channel < layout.head_dim) c.plan.mailbox.token[(b * heads + blockIdx.x) * layout.head_dim + channel] = x;
    if (kv < 0) {
      c.work.queries[(b * layout.q_heads + head) * layout.dim() + channel] = x * c.step.scale;
    } else if (const int past = past_of(c, b); past >= 0) {
      put(resident(c, b, which), ring_slot(c, past), head, channel, layout.head_dim, x);
      if (past < kSinkTokens) put(resident(c, b, which), past, head, channel, layout.head_dim, x);
    }
  }
  if (ring) ring_when_all_arrive(c);
}

// A warp keeps a running softmax over every kRowParts-th resident row, for one query head.
__global__ void __launch_bounds__(kRowWarps* kWarp) attend_kernel(const __grid_constant__ Context c) {
  const Layout& layout = c.plan.layout;
  const int b = blockIdx.z, head = blockIdx.y, part = blockIdx.x * kRowWarps + threadIdx.x / kWarp;
  const int lane = threadIdx.x % kWarp, dim = layout.dim(), kv_head = head / layout.group();
  const Note note = c.work.frames[b].note;
  const Tensor keys = resident(c, b, 0), values = resident(c, b, 1);
  float q[kRowRegisters], weighted[kRowRegisters] = {}, peak = -INFINITY, total = 0;
#pragma unroll
  for (int j = 0; j < kRowRegisters; ++j) {
    q[j] = j * kWarp + lane < dim ? c.work.queries[(b * layout.q_heads + head) * dim + j * kWarp + lane] : 0;
  }
  for (int i = part; i < note.sink_end + note.past + 1 - note.recent_begin; i += kRowParts) {
    const int slot = i < note.sink_end ? i : ring_slot(c, note.recent_begin + i - note.sink_end);
    float score = 0, value[kRowRegisters];
#pragma unroll
    for (int j = 0; j < kRowRegisters; ++j) {
      score += q[j] * get(keys, slot, kv_head, j * kWarp + lane, layout.head_dim);
      value[j] = get(values, slot, kv_head, j * kWarp + lane, layout.head_dim);
    }
    score = warp_sum(score);
    if (c.step.softcap != 0) score = tanhf(score / c.step.softcap) * c.step.softcap;
    const float top = fmaxf(peak, score), shrink = expf(peak - top), weight = expf(score - top);
#pragma unroll
    for (int j = 0; j < kRowRegisters; ++j) weighted[j] = weighted[j] * shrink + weight * value[j];
    total = total * shrink + weight;
    peak = top;
  }
  float* out = c.work.partials + ((b * layout.q_heads + head) * kRowParts + part) * (dim + 2);
#pragma unroll
  for (int j = 0; j < kRowRegisters; ++j) {
    if (j * kWarp + lane < dim) out[j * kWarp + lane] = weighted[j];
  }
  if (lane == 0) out[dim] = peak, out[dim + 1] = total;
}

__device__ uint64_t nanoseconds() {
  uint64_t now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

// Whether the CPU answered in time, and well. After one timeout no step waits, so a graph ends promptly.
__device__ bool await_answer(const Context& c) {
  volatile Bell& bell = *c.plan.mailbox.bell;
  volatile Counters& counters = *c.work.counters;
  const uint32_t ticket = counters.ticket;
  const uint64_t deadline = nanoseconds() + static_cast<uint64_t>(c.step.patience * 1e9);
  while (!counters.gave_up) {
    // `answered` and `failed` in one read of the bus.
    const uint64_t reply = *reinterpret_cast<volatile uint64_t*>(&bell.answered);
    if (static_cast<uint32_t>(reply) == ticket) return reply >> 32 == 0;
    if (nanoseconds() < deadline) continue;
    counters.gave_up = 1;
    bell.expired = 1;
  }
  return false;
}

// Takes the sketch of a tile that the token completed, and lets the sequence grow.
__device__ void accept(const Context& c, int b, int past) {
  const Layout& layout = c.plan.layout;
  const Slot& slot = c.step.slots[b];
  const bool completes = slot.sketch && layout.tile_end(past) == past + 1 && layout.tile_index(past) < slot.tiles &&
                         slot.progress->sketched == layout.tile_begin(past);
  const int vectors = layout.kv_heads * sketch_bytes(layout.dim(), sketch_width(layout.block_len)) / sizeof(uint4);
  for (int i = threadIdx.x; completes && i < vectors; i += kThreads) {
    reinterpret_cast<uint4*>(slot.sketch)[int64_t{layout.tile_index(past)} * vectors + i] =
        __ldcv(reinterpret_cast<const uint4*>(c.plan.mailbox.new_sketch) + b * vectors + i);
  }
  __syncthreads();
  if (threadIdx.x > 0) return;
  slot.progress->length = past + 1;
  if (completes) slot.progress->sketched = past + 1;
}

// One thread block per query head. A failed step gives NaN, never an earlier answer.
__global__ void __launch_bounds__(kThreads) merge_kernel(const __grid_constant__ Context c) {
  const Layout& layout = c.plan.layout;
  const int b = blockIdx.y, head = blockIdx.x, row = b * layout.q_heads + head, dim = layout.dim();
  const int channel = min(static_cast<int>(threadIdx.x), layout.head_dim - 1), past = c.work.frames[b].note.past;
  const float* partials = c.work.partials + row * kRowParts * (dim + 2);
  float peak = -INFINITY, total = 0, weighted = 0;
  for (int part = 0; part < kRowParts; ++part) peak = fmaxf(peak, partials[part * (dim + 2) + dim]);
  for (const float* part = partials; part < partials + kRowParts * (dim + 2); part += dim + 2) {
    total += expf(part[dim] - peak) * part[dim + 1];
    weighted += expf(part[dim] - peak) * part[channel];
  }
  const bool answered = __syncthreads_and(threadIdx.x > 0 || await_answer(c));
  if (threadIdx.x < layout.head_dim) {
    const float lse = __ldcv(c.plan.mailbox.lse + row),
                theirs = __ldcv(c.plan.mailbox.out + row * layout.head_dim + channel);
    const float top = fmaxf(peak, lse), mine = expf(peak - top), other = expf(lse - top);
    put(c.step.out, b, head, channel, layout.head_dim,
        answered ? (weighted * mine + theirs * other) / (total * mine + other) : NAN);
  }
  if (head > 0) return;
  if (answered) return accept(c, b, past);
  // The ring now holds a token that the CPU does not, so what it holds from there on is void.
  Progress& held = *c.step.slots[b].progress;
  if (threadIdx.x == 0 && past >= 0) {
    held.sink_end = min(held.sink_end, past);
    held.recent_begin = held.length;
  }
}

}  // namespace

int64_t workspace_bytes(const Plan& plan) { return carve(plan, nullptr).bytes; }

void decode_step(Stream stream_handle, const Plan& plan, const StepArguments& arguments) {
  const cudaStream_t stream = stream_of(stream_handle);
  const Layout& layout = plan.layout;
  const Context context{plan, arguments, carve(plan, arguments.workspace)};
  const Reach& reach = arguments.reach;
  const bool scans = plan.room > 0 && (reach.budget != Reach::kUnlimited || reach.top_blocks != Reach::kUnlimited);
  post_kernel<<<dim3(layout.q_heads + 2 * layout.kv_heads + 1, plan.batch), kThreads, 0, stream>>>(context, !scans);
  if (scans) nominate(stream, context);
  attend_kernel<<<dim3(kRowParts / kRowWarps, layout.q_heads, plan.batch), kRowWarps * kWarp, 0, stream>>>(context);
  merge_kernel<<<dim3(layout.q_heads, plan.batch), kThreads, 0, stream>>>(context);
  check(cudaGetLastError(), "launching a decode step");
}

}  // namespace skv::cuda
