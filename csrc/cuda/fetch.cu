// Receives the missed rows from the CPU, one gather chunk at a time. Other thread blocks attend the window and score
// the hot rows meanwhile.
#include <algorithm>

#include "cuda/receive.cuh"
#include "cuda/score.cuh"
#include "cuda/window.cuh"

namespace skv::cuda {
namespace {

// With a thread block per gather chunk, all have found their rows' places before the CPU has filled the first.
constexpr int kMaxChunkBlocks = 256, kThreads = kReceiveThreads;
constexpr int kResidentBlocks = 3;                           // that a multiprocessor runs at once
constexpr int kWindowBlocks = kRowParts * kWarp / kThreads;  // per query head

// Chooses where a missed row goes: among the hot rows, or else in the overflow buffer.
__device__ uint8_t* find_place(const StepContext& c, const Scratch& scratch, int index) {
  const Layout& layout = c.config.layout;
  const auto [row, candidate] = scratch.misses[index];
  const int b = row.head / layout.kv_heads, head = row.head % layout.kv_heads;
  const StepPlan& plan = c.work.plans[b];
  if (int32_t* asker = c.step.tokens > 1 ? scratch.asker(head, row.position) : nullptr) *asker = 0;
  uint8_t* place = row.position < plan.hot_end ? HotRows(c, b).claim(head, row.position, plan.now) : nullptr;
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

// Copies this thread block's gather chunks to the device. If the CPU fails, the rows hold anything: the kernels that
// follow stay in bounds, and the merge gives NaN.
__device__ void receive_chunks(const StepContext& c, int block, int blocks) {
  __shared__ uint4* places[kGatherChunk];
  const Scratch scratch = *c.step.scratch;
  const int misses = c.work.counters->misses, vectors = hot_row(c.config.layout).bytes / sizeof(uint4);
  if (misses > 0) prefetch_weights(c, block, blocks);
  for (int first = block * kGatherChunk; first < misses; first += blocks * kGatherChunk) {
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

// How many thread blocks have each job, in their order.
struct Jobs {
  int answer, chunks, window, scoring;
};

__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    fetch_kernel(const __grid_constant__ StepContext c, Jobs jobs) {
  await_earlier_kernels();
  int block = static_cast<int>(blockIdx.x) - jobs.answer;
  if (block < 0) return receive_answer(c);
  if (block < jobs.chunks) return receive_chunks(c, block, jobs.chunks);
  if ((block -= jobs.chunks) < jobs.window) {
    const int head = block / kWindowBlocks, q_heads = c.config.layout.q_heads;
    return attend_window(c, head / q_heads, head % q_heads, (block % kWindowBlocks * kThreads + threadIdx.x) / kWarp);
  }
  const int tile = (block -= jobs.window) / kParts,
            tiles = c.config.layout.kv_heads * head_tiles(c.config.layout.group());
  score_hot(c, HeadTile(c, tile / tiles, tile % tiles), block % kParts);
}

// Gives the shared candidates the places where their rows have arrived. The grid is: parts, KV heads, tokens.
__global__ void __launch_bounds__(kThreads) share_kernel(const __grid_constant__ StepContext c) {
  await_earlier_kernels();
  const Scratch scratch = *c.step.scratch;
  const int64_t first = (blockIdx.z * gridDim.y + blockIdx.y) * scratch.capacity;
  const int count = c.work.plans[blockIdx.z].info.rescored;
  for (int i = blockIdx.x * kThreads + threadIdx.x; i < count; i += kParts * kThreads) {
    const uint8_t*& place = scratch.places[first + i];
    if (scratch.sources[first + i] == Source::kShared) place = *reinterpret_cast<const uint8_t* const*>(place);
  }
}

// The thread blocks that wait for chunks. They leave each multiprocessor a place for the work that they overlap.
int chunk_blocks() {
  int device = 0, multiprocessors = 0;
  check(cudaGetDevice(&device), "finding the GPU");
  check(cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, device), "asking for the GPU's size");
  return std::min(kMaxChunkBlocks, (kResidentBlocks - 1) * multiprocessors);
}

}  // namespace

void fetch(cudaStream_t stream, const StepContext& c) {
  const dim3 scoring = head_tile_grid(c.config, c.step.gpu_selects ? kParts : 0);
  const Jobs jobs{!c.step.gpu_selects, c.step.gpu_selects ? chunk_blocks() : 0,
                  c.config.batch * c.config.layout.q_heads * kWindowBlocks,
                  static_cast<int>(scoring.x * scoring.y * scoring.z)};
  launch(fetch_kernel, jobs.answer + jobs.chunks + jobs.window + jobs.scoring, kThreads, 0, stream, c, jobs);
  if (c.step.gpu_selects && c.step.tokens > 1) {
    launch(share_kernel, dim3(kParts, c.config.layout.kv_heads, c.config.batch), kThreads, 0, stream, c);
  }
}

}  // namespace skv::cuda
