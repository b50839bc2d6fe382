// Taking what the CPU delivers: the missing rows, crate by crate as it fills them, and its answer.
//
// Reads of one line of host memory go one after another, at half a microsecond each, so every line has one reader.
#include "cuda/hot.cuh"

namespace skv::cuda {
namespace {

// With a thread block per crate, all have found their places by the time that the CPU has filled the first.
constexpr int kBlocks = 256, kThreads = 256, kReadsPerThread = 5;
constexpr int kPollNanoseconds = 1000;  // so that polling leaves the bus to the rows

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

// Waits for the CPU to answer, or to fill a crate if there is a `receipt`, and says whether all is well. After one
// timeout no step waits, so a graph ends promptly.
__device__ bool await_cpu(const Context& c, int nap = 0, const volatile Receipt* receipt = nullptr) {
  constexpr int kPollsPerCheck = 64;
  volatile Bell& bell = *c.plan.mailbox.bell;
  volatile Counters& counters = *c.work.counters;
  const uint32_t ticket = counters.ticket;
  const uint64_t deadline = nanoseconds() + static_cast<uint64_t>(c.step.patience * 1e9);
  while (!counters.gave_up) {
    for (int i = 0; receipt && i < kPollsPerCheck; ++i) {
      if (receipt->full) return true;
      __nanosleep(nap);
    }
    // `answered` and `failed` in one read of the bus.
    const uint64_t reply = *reinterpret_cast<volatile uint64_t*>(&bell.answered);
    if (static_cast<uint32_t>(reply) == ticket) return reply >> 32 == 0;
    if (nanoseconds() < deadline) continue;
    counters.gave_up = 1;
    bell.expired = 1;
  }
  return false;
}

__device__ void take_answer(const Context& c) {
  const Layout& layout = c.plan.layout;
  const bool answered = __syncthreads_and(threadIdx.x > 0 || await_cpu(c));
  if (threadIdx.x == 0) c.work.counters->answered = answered;
  bool needed = false;
  for (int b = threadIdx.x; b < c.plan.batch; b += kThreads) needed |= !c.work.frames[b].alone;
  if (!__syncthreads_or(needed)) return;
  // Both are allocated in whole vectors.
  const int lse_vectors = ceil_div(c.plan.batch * layout.q_heads, 4);
  const int vectors = lse_vectors + ceil_div(c.plan.batch * layout.q_heads * layout.head_dim, 4);
  copy_in(
      vectors,
      [&](int i) { return i < lse_vectors ? c.plan.mailbox.lse + 4 * i : c.plan.mailbox.out + 4 * (i - lse_vectors); },
      [&](int i) { return i < lse_vectors ? c.work.cpu_lse + 4 * i : c.work.cpu_out + 4 * (i - lse_vectors); });
}

__device__ uint8_t* find_place(const Context& c, const Scratch& scratch, int index) {
  const Layout& layout = c.plan.layout;
  const auto [row, candidate] = scratch.misses[index];
  const int b = row.head / layout.kv_heads;
  const Frame& frame = c.work.frames[b];
  uint8_t* place = row.position < frame.keep_end
                       ? HotRows(c, b).claim(row.head % layout.kv_heads, row.position, frame.note.past + 1)
                       : nullptr;
  if (!place) place = scratch.overflow + int64_t{index} * hot_row(layout).bytes;
  scratch.places[row.head * scratch.capacity + candidate] = place;
  return place;
}

// Brings the candidates that were hot into the second-level cache, while there is nothing else to do.
__device__ void warm(const Context& c, const Scratch& scratch, int bytes) {
  const int kv_heads = c.plan.layout.kv_heads, blocks = (gridDim.x - 1) / kv_heads;  // per head
  const int total = c.work.frames[0].note.rescored;
  if (c.plan.batch > 1 || blockIdx.x >= blocks * kv_heads) return;  // a batch's would not fit
  for (int i = blockIdx.x / kv_heads * kThreads + threadIdx.x; i < total; i += blocks * kThreads) {
    const uint8_t* row = scratch.places[blockIdx.x % kv_heads * scratch.capacity + i];
    for (int at = 0; row && at < bytes + 64; at += 64)
      asm volatile("prefetch.global.L2 [%0];" ::"l"(row + min(at, bytes - 1)));
  }
}

// If the CPU fails, the rows hold anything. The kernels that follow stay in bounds, and the merge gives NaN.
__global__ void __launch_bounds__(kThreads) fetch_kernel(const __grid_constant__ Context c, int mode) {
  __shared__ uint4* places[kCrate];
  if (blockIdx.x == gridDim.x - 1) return take_answer(c);
  const Scratch scratch = *c.step.scratch;
  const int misses = c.work.counters->misses, vectors = hot_row(c.plan.layout).bytes / sizeof(uint4);
  if (mode % 2) warm(c, scratch, vectors * sizeof(uint4));
  bool coming = true;
  for (int first = blockIdx.x * kCrate; first < misses; first += (gridDim.x - 1) * kCrate) {
    const int rows = min(kCrate, misses - first);
    if (threadIdx.x < rows) places[threadIdx.x] = reinterpret_cast<uint4*>(find_place(c, scratch, first + threadIdx.x));
    coming = __syncthreads_and(
        coming && (threadIdx.x != kCrate || await_cpu(c, mode / 2, scratch.dock.receipts + first / kCrate)));
    if (threadIdx.x == kCrate) scratch.dock.receipts[first / kCrate].full = 0;
    const uint4* crate = reinterpret_cast<const uint4*>(scratch.dock.rows) + int64_t{first} * vectors;
    copy_in(
        coming ? rows * vectors : 0, [&](int i) { return crate + i; },
        [&](int i) { return places[i / vectors] + i % vectors; });
    __syncthreads();
  }
}

}  // namespace

void fetch(cudaStream_t stream, const Context& c) {
  fetch_kernel<<<c.step.chooses ? (getenv("FB") ? atoi(getenv("FB")) : kBlocks) + 1 : 1, kThreads, 0, stream>>>(
      c, getenv("LD") ? atoi(getenv("LD")) : 0);
}

}  // namespace skv::cuda
