// Waiting for the CPU, and reading what it delivers.
//
// Reads of one line of host memory go one after another, at half a microsecond each, so every line has one reader.
#pragma once

#include "cuda/step.cuh"

namespace skv::cuda {

constexpr int kReceiveThreads = 256, kReadsPerThread = 5;
constexpr int kPollNanoseconds = 500;  // so that polling leaves the bus to the rows

// Copies vectors of 16 bytes from the host, with several reads in flight per thread.
template <class From, class To>
__device__ void copy_in(int vectors, From from, To to) {
  for (int begin = threadIdx.x; begin < vectors; begin += kReadsPerThread * kReceiveThreads) {
    uint4 read[kReadsPerThread];
#pragma unroll
    for (int j = 0; j < kReadsPerThread; ++j) {
      if (const int i = begin + j * kReceiveThreads; i < vectors)
        read[j] = __ldcv(reinterpret_cast<const uint4*>(from(i)));
    }
#pragma unroll
    for (int j = 0; j < kReadsPerThread; ++j) {
      if (const int i = begin + j * kReceiveThreads; i < vectors) *reinterpret_cast<uint4*>(to(i)) = read[j];
    }
  }
}

__device__ inline uint64_t nanoseconds() {
  uint64_t now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

// These read a flag that the CPU sets with a release store. What the CPU wrote before is then visible to this thread,
// and after a barrier to its thread block. A fence after the wait would do too, but it also waits for earlier writes.
__device__ inline uint32_t load_acquire(const uint32_t* flag) {
  uint32_t value;
  asm volatile("ld.acquire.sys.u32 %0, [%1];" : "=r"(value) : "l"(flag) : "memory");
  return value;
}

__device__ inline uint64_t load_acquire(const uint64_t* flag) {
  uint64_t value;
  asm volatile("ld.acquire.sys.u64 %0, [%1];" : "=l"(value) : "l"(flag) : "memory");
  return value;
}

// Waits for the CPU to answer, or with a `flag`, to fill that gather chunk. Returns false on a failure or a timeout.
// After one timeout no step waits, so a graph ends promptly.
__device__ inline bool await_cpu(const StepContext& c, const ReadyFlag* flag = nullptr) {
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

// One thread block takes the CPU's answer, and its partial result. Nothing needs them before the merge.
__device__ inline void receive_answer(const StepContext& c) {
  const Layout& layout = c.config.layout;
  const bool answered = __syncthreads_and(threadIdx.x > 0 || await_cpu(c));
  if (threadIdx.x == 0) c.work.counters->answered = answered;
  bool needed = false;
  for (int b = threadIdx.x; b < c.config.batch; b += kReceiveThreads) needed |= !c.work.plans[b].gpu_only;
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

// Starts one thread block's share of the model's next weights on their way to L2. Memory would otherwise idle, while
// rows are awaited or, if none are, while the candidates are ranked.
__device__ inline void prefetch_weights(const StepContext& c, int block, int blocks) {
#if __CUDA_ARCH__ >= 900
  constexpr int kBytes = 4096;
  const int64_t at = (block + int64_t{threadIdx.x} * blocks) * kBytes;
  if (at + kBytes > c.step.next_bytes) return;
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(c.step.next_weights + at), "r"(kBytes));
#endif
}

}  // namespace skv::cuda
