// The largest of many weights, without a sort. Three kernels in a row take part:
//
//   the first turns weights into 16-bit keys, and counts them by their top 11 bits
//   `refine`  finds the bin where the wanted count is reached, and counts the last 5 bits in that bin
//   the last  takes the keys above the threshold, and the earliest at it
//
// A contest is one ranking or several in a row, and uses the first one's histograms. Counts are integers, so the
// result is the same on every run.
#pragma once

#include "cuda/step.cuh"

namespace skv::cuda {

constexpr int kTopKey = 65535;
constexpr int kSelectWarps = 16;
constexpr int kSelectThreads = kSelectWarps * kWarp;

inline dim3 ranking_grid(const Plan& plan) { return dim3(kParts, plan.rankings, plan.batch); }

__device__ inline int2 share(int count, int part, int parts) {
  return {static_cast<int>(int64_t{count} * part / parts), static_cast<int>(int64_t{count} * (part + 1) / parts)};
}

// Of the rescored candidates: a ranking's contest, and the fours that make up a part.
__device__ inline int contest_of(const Context& c, const Frame& frame, int ranking) {
  return frame.together ? blockIdx.z * c.plan.rankings : ranking;
}
__device__ inline int2 own_fours(const Frame& frame) {
  return share((frame.note.rescored + 3) / 4, blockIdx.x, kParts);
}

__device__ inline int warp_prefix(int x) {  // inclusive
  for (int step = 1; step < kWarp; step *= 2) {
    const int below = __shfl_up_sync(kAllLanes, x, step);
    if (threadIdx.x % kWarp >= step) x += below;
  }
  return x;
}

// Sums `count`, which is the same in all lanes of a warp, over the warps before this one (x) and over all (y).
template <int Warps>
__device__ int2 over_warps(int count) {
  __shared__ int counts[Warps];
  const int lane = threadIdx.x % kWarp;
  __syncthreads();
  if (lane == 0) counts[threadIdx.x / kWarp] = count;
  __syncthreads();
  const int each = lane < Warps ? counts[lane] : 0;
  return {__reduce_add_sync(kAllLanes, lane < threadIdx.x / kWarp ? each : 0), __reduce_add_sync(kAllLanes, each)};
}

// Five bits of exponent and eleven of mantissa, for weights from 2^-27 to 2^5. Smaller ones tie at 1.
__device__ inline uint32_t key_of(float weight) {
  return min(max(static_cast<int>(__float_as_uint(weight) >> 12) - ((127 - 27) << 11), 1), kTopKey);
}

// A thread block's count of its keys. Synchronize between making it and adding to it.
class Histogram {
 public:
  __device__ explicit Histogram(int (&bins)[kCoarseBins]) : bins_(bins) {
    for (int bin = threadIdx.x; bin < kCoarseBins; bin += kSelectThreads) bins_[bin] = 0;
  }

  // Keys of 0 do no harm in the lowest bin, since there are enough others and `refine` leaves them out.
  __device__ void add(uint32_t key) const { atomicAdd(&bins_[key / kFineBins], 1); }

  // Puts a key that has been added above all others.
  __device__ void raise(uint16_t& key) const {
    atomicSub(&bins_[key / kFineBins], 1);
    add(key = kTopKey);
  }

  __device__ void hand_in(const Context& c, int contest) const {
    __syncthreads();
    for (int bin = threadIdx.x; bin < kCoarseBins; bin += kSelectThreads) {
      if (bins_[bin] > 0) atomicAdd(&c.work.coarse[contest * kCoarseBins + bin], bins_[bin]);
    }
    if (blockIdx.x == 0 && threadIdx.x < kFineBins) c.work.fine[contest * kFineBins + threadIdx.x] = 0;
  }

 private:
  int* bins_;
};

// For a thread block of `ranking_grid`, whose keys are the fours in `range`.
__device__ inline void refine(const Context& c, int contest, int wanted, const uint16_t* keys, int2 range) {
  constexpr int kBinsPerThread = kCoarseBins / kSelectThreads;
  __shared__ int fine[kFineBins + 1];
  __shared__ int2 cut;
  const int top_bin = kCoarseBins - 1 - threadIdx.x * kBinsPerThread;
  int bins[kBinsPerThread], sum = 0;
#pragma unroll
  for (int i = 0; i < kBinsPerThread; ++i) sum += bins[i] = c.work.coarse[contest * kCoarseBins + top_bin - i];
  if (threadIdx.x <= kFineBins) fine[threadIdx.x] = 0;
  const int prefix = warp_prefix(sum);
  int above = over_warps<kSelectWarps>(__shfl_sync(kAllLanes, prefix, kWarp - 1)).x + prefix - sum;
#pragma unroll
  for (int i = 0; i < kBinsPerThread; above += bins[i++]) {
    if (above < wanted && above + bins[i] >= wanted) cut = {top_bin - i, wanted - above};
  }
  __syncthreads();
  const int cut_bin = cut.x;
  int higher = 0;
#pragma unroll 8
  for (int i = range.x + threadIdx.x; i < range.y; i += kSelectThreads) {
    const ushort4 four = reinterpret_cast<const ushort4*>(keys)[i];
    for (const int key : {four.x, four.y, four.z, four.w}) {
      higher += key / kFineBins > cut_bin;
      if (key / kFineBins == cut_bin && key > 0) atomicAdd(&fine[key % kFineBins], 1);
    }
  }
  higher = __reduce_add_sync(kAllLanes, higher);
  if (threadIdx.x % kWarp == 0) atomicAdd(&fine[kFineBins], higher);
  __syncthreads();
  if (threadIdx.x >= kWarp) return;
  static_assert(kFineBins == kWarp);
  const int bin = kFineBins - 1 - threadIdx.x, part = own_ranking() * kParts + blockIdx.x;
  if (fine[bin] > 0) atomicAdd(&c.work.fine[contest * kFineBins + bin], fine[bin]);
  c.work.reaching[part * (kFineBins + 1) + bin] = fine[kFineBins] + warp_prefix(fine[bin]);
  if (threadIdx.x > 0) return;
  c.work.reaching[part * (kFineBins + 1) + kFineBins] = fine[kFineBins];
  if (part == contest * kParts) c.work.cuts[contest] = cut;
}

struct Cut {
  int key, ties;  // keys above `key` win, and so do the first `ties` that equal it
};

// Each warp works it out for itself.
__device__ inline Cut find_cut(const Context& c, int contest) {
  const int count = c.work.fine[contest * kFineBins + kFineBins - 1 - threadIdx.x % kWarp];
  const int2 cut = c.work.cuts[contest];
  const int prefix = warp_prefix(count), holder = __ffs(__ballot_sync(kAllLanes, prefix >= cut.y)) - 1;
  return {cut.x * kFineBins + kFineBins - 1 - holder, cut.y - __shfl_sync(kAllLanes, prefix - count, holder)};
}

struct Threshold : Cut {
  int above_before, tied_before;  // in the contest's earlier parts
};

// For one part of a ranking. It also clears the histogram for its next use.
__device__ inline Threshold find_threshold(const Context& c, int contest, int ranking, int own) {
  constexpr int kBinsPerPart = kCoarseBins / kParts;
  const Cut cut = find_cut(c, contest);
  const int lane = threadIdx.x % kWarp, bin = cut.key & (kFineBins - 1);
  int above = 0, reached = 0;
#pragma unroll 8
  for (int part = contest * kParts + lane; part < ranking * kParts + own; part += kWarp) {
    reached += c.work.reaching[part * (kFineBins + 1) + bin];
    above += c.work.reaching[part * (kFineBins + 1) + bin + 1];
  }
  if (threadIdx.x < kBinsPerPart) c.work.coarse[ranking * kCoarseBins + own * kBinsPerPart + threadIdx.x] = 0;
  return {cut, __reduce_add_sync(kAllLanes, above), __reduce_add_sync(kAllLanes, reached - above)};
}

}  // namespace skv::cuda
