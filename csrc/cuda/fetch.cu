// Receives what the CPU delivers: the missed rows, one gather chunk at a time, and its partial result. Other thread
// blocks attend the window and score the hot rows meanwhile.
//
// Reads of one line of host memory go one after another, at half a microsecond each, so every line has one reader.
#include "cuda/score.cuh"
#include "cuda/window.cuh"

namespace skv::cuda {
namespace {

// With a thread block per gather chunk, all have found their rows' places before the CPU has filled the first.
constexpr int kBlocks = 256, kThreads = 256, kReadsPerThread = 5;
constexpr int kWindowBlocks = kRowParts * kWarp / kThreads;  // per query head
constexpr int kPollNanoseconds = 500;                        // so that polling leaves the bus to the rows

// Copies vectors of 16 bytes from the host, with several reads in flight per thread.
template <class From, class To>
__device__ void copy_in(int vectors, From from, To to) {
  for (int begin = threadIdx.x; begin < vectors; begin += kReadsPerThread * kThreads) {
    uint4 read[kReadsPerThread];
#pragma unroll
    for (int j = 0; j < kReadsPerThread; ++j) {
      if (const int i = begin + j * kThreads; i < vectors) read[j] = __ldcv(reinterpret_cast<const uint4*>(from(i)));
    }
#pragma unroll
    for (int j = 0; j < kReadsPerThread; ++j) {
      if (const int i = begin + j * kThreads; i < vectors) *reinterpret_cast<uint4*>(to(i)) = read[j];
    }
  }
}

__device__ uint64_t nanoseconds() {
  uint64_t now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

// These read a flag that the CPU sets with a release store. What the CPU wrote before is then visible to this thread,
// and after a barrier to its thread block. A fence after the wait would do too, but it also waits for earlier writes.
__device__ uint32_t load_acquire(const uint32_t* flag) {
  uint32_t value;
  asm volatile("ld.acquire.sys.u32 %0, [%1];" : "=r"(value) : "l"(flag) : "memory");
  return value;
}

__device__ uint64_t load_acquire(const uint64_t* flag) {
  uint64_t value;
  asm volatile("ld.acquire.sys.u64 %0, [%1];" : "=l"(value) : "l"(flag) : "memory");
  return value;
}

// Waits for the CPU to answer, or with a `flag`, to fill that gather chunk. Returns false on a failure or a timeout.
// After one timeout no step waits, so a graph ends promptly.
__device__ bool await_cpu(const StepContext& c, const ReadyFlag* flag = nullptr) {
  constexpr int kPollsPerCheck = 64;
  Doorbell& doorbell = *c.config.mailbox.doorbell;
  volatile Counters& counters = *c.work.counters;
  const uint32_t ticket = counters.ticket;
  const uint64_t deadline = nanoseconds() + static_cast<uint64_t>(c.step.timeout * 1e9);
  while (!counters.gave_up) {
    for (int i = 0; flag && i < kPollsPerCheck; ++i) {
      if (load_acquire(&flag->ready)) return true;
      __nanosleep(kPollNanoseconds);
    }
    // `answered` and `failed` in one read of the bus.
    const uint64_t reply = load_acquire(reinterpret_cast<const uint64_t*>(&doorbell.answered));
    if (static_cast<uint32_t>(reply) == ticket) return reply >> 32 == 0;
    if (nanoseconds() < deadline) continue;
    counters.gave_up = 1;
    *static_cast<volatile uint32_t*>(&doorbell.expired) = 1;
  }
  return false;
}

__device__ void receive_answer(const StepContext& c) {
  const Layout& layout = c.config.layout;
  const bool answered = __syncthreads_and(threadIdx.x > 0 || await_cpu(c));
  if (threadIdx.x == 0) c.work.counters->answered = answered;
  bool needed = false;
  for (int b = threadIdx.x; b < c.config.batch; b += kThreads) needed |= !c.work.plans[b].gpu_only;
  if (!__syncthreads_or(needed)) return;
  // Both are allocated in whole vectors.
  const int lse_vectors = ceil_div(c.config.batch * layout.q_heads, 4);
  const int vectors = lse_vectors + ceil_div(c.config.batch * layout.q_heads * layout.head_dim, 4);
  copy_in(
      vectors,
      [&](int i) {
        return i < lse_vectors ? c.config.mailbox.lse + 4 * i : c.config.mailbox.out + 4 * (i - lse_vectors);
      },
      [&](int i) { return i < lse_vectors ? c.work.cpu_lse + 4 * i : c.work.cpu_out + 4 * (i - lse_vectors); });
}

// Chooses where a missed row goes: among the hot rows, or else in the overflow buffer.
__device__ uint8_t* find_place(const StepContext& c, const Scratch& scratch, int index) {
  const Layout& layout = c.config.layout;
  const auto [row, candidate] = scratch.misses[index];
  const int b = row.head / layout.kv_heads;
  const StepPlan& plan = c.work.plans[b];
  uint8_t* place = row.position < plan.hot_end
                       ? HotRows(c, b).claim(row.head % layout.kv_heads, row.position, plan.info.past + 1)
                       : nullptr;
  if (!place) place = scratch.overflow + int64_t{index} * hot_row(layout).bytes;
  scratch.places[row.head * scratch.capacity + candidate] = place;
  return place;
}

// Scores the candidates whose rows are hot. It also prefetches their values into L2, unless the batch has several
// sequences, whose values would all have to fit.
__device__ void score_hot(const StepContext& c, const HeadTile& heads, int part) {
  static_assert(kThreads == kScanWarps * kWarp);
  const Scorer scorer(c, heads);
  const int bytes = c.config.batch == 1 ? hot_row(c.config.layout).bytes : 0;
  for_format(c.config.layout.k_format, [&]<Format F>() {
    scorer.for_stretches(part, [&](int candidate, const uint8_t* place, bool missing) {
      const uint8_t* row = candidate < 0 || missing ? nullptr : place;
      for (int at = 0; row && bytes > 0 && at < bytes + 64; at += 64) prefetch(row + min(at, bytes - 1));
      const Scores scores = scorer.score<F, 4>(row, {});
      if (row) scorer.scores(candidate) = scores;
    });
  });
}

// Starts one thread block's share of the model's next weights on their way to L2, since memory idles during the wait.
__device__ void prefetch_weights(const StepContext& c, int block) {
#if __CUDA_ARCH__ >= 900
  constexpr int kBytes = 4096;
  const int64_t at = (int64_t{block} + threadIdx.x * kBlocks) * kBytes;
  if (at + kBytes > c.step.next_bytes) return;
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(c.step.next_weights + at), "r"(kBytes));
#endif
}

// Copies this thread block's gather chunks to the device. If the CPU fails, the rows hold anything: the kernels that
// follow stay in bounds, and the merge gives NaN.
__device__ void receive_chunks(const StepContext& c, int block) {
  __shared__ uint4* places[kGatherChunk];
  const Scratch scratch = *c.step.scratch;
  const int misses = c.work.counters->misses, vectors = hot_row(c.config.layout).bytes / sizeof(uint4);
  if (misses > 0) prefetch_weights(c, block);
  for (int first = block * kGatherChunk; first < misses; first += kBlocks * kGatherChunk) {
    const int rows = min(kGatherChunk, misses - first);
    const uint4* chunk = reinterpret_cast<const uint4*>(scratch.staging.rows) + int64_t{first} * vectors;
    if (threadIdx.x < rows) places[threadIdx.x] = reinterpret_cast<uint4*>(find_place(c, scratch, first + threadIdx.x));
    ReadyFlag* flag = scratch.staging.ready_flags + first / kGatherChunk;
    const bool ready = __syncthreads_and(threadIdx.x != kGatherChunk || await_cpu(c, flag));
    if (threadIdx.x == kGatherChunk) flag->ready = 0;
    copy_in(
        ready ? rows * vectors : 0, [&](int i) { return chunk + i; },
        [&](int i) { return places[i / vectors] + i % vectors; });
    __syncthreads();
  }
}

// How many thread blocks have each job, in their order. One more comes first, and takes the answer.
struct Jobs {
  int chunks, window, scoring;
};

__global__ void __launch_bounds__(kThreads, 3) fetch_kernel(const __grid_constant__ StepContext c, Jobs jobs) {
  await_earlier_kernels();
  int block = static_cast<int>(blockIdx.x) - 1;
  if (block < 0) return receive_answer(c);
  if (block < jobs.chunks) return receive_chunks(c, block);
  if ((block -= jobs.chunks) < jobs.window) {
    const int head = block / kWindowBlocks, q_heads = c.config.layout.q_heads;
    return attend_window(c, head / q_heads, head % q_heads, (block % kWindowBlocks * kThreads + threadIdx.x) / kWarp);
  }
  const int tile = (block -= jobs.window) / kParts,
            tiles = c.config.layout.kv_heads * head_tiles(c.config.layout.group());
  score_hot(c, HeadTile(c, tile / tiles, tile % tiles), block % kParts);
}

}  // namespace

void fetch(cudaStream_t stream, const StepContext& c) {
  const dim3 scoring = head_tile_grid(c.config, c.step.gpu_selects ? kParts : 0);
  const Jobs jobs{c.step.gpu_selects ? kBlocks : 0, c.config.batch * c.config.layout.q_heads * kWindowBlocks,
                  static_cast<int>(scoring.x * scoring.y * scoring.z)};
  launch(fetch_kernel, 1 + jobs.chunks + jobs.window + jobs.scoring, kThreads, 0, stream, c, jobs);
}

void fetch_misses(cudaStream_t stream, const StepContext& c) {
  launch(fetch_kernel, 1 + kBlocks, kThreads, 0, stream, c, Jobs{kBlocks, 0, 0});
}

}  // namespace skv::cuda
