// The largest of many weights, without a sort. Three kernels in a row take part:
//
//   the first turns weights into 16-bit keys, and counts them by their top 11 bits
//   `refine`  finds the bin where the wanted count is reached, and counts the last 5 bits in that bin
//   the last  takes the keys above the threshold, and the earliest at it
//
// A scope is the consecutive rankings that share one top-k, and it uses the first one's histograms. Counts are
// integers, so the result is the same on every run.
#pragma once

#include "cuda/step.cuh"

namespace skv::cuda {

constexpr int kTopKey = 65535;
constexpr int kSelectWarps = 16;
constexpr int kSelectThreads = kSelectWarps * kWarp;

inline dim3 ranking_grid(const DecoderConfig& config) { return dim3(kParts, config.rankings, config.batch); }

__device__ inline int2 share(int count, int part, int parts) {
  return {static_cast<int>(int64_t{count} * part / parts), static_cast<int>(int64_t{count} * (part + 1) / parts)};
}

// The first ranking of a ranking's scope, for the rescored candidates.
__device__ inline int scope_of(const StepContext& c, const StepPlan& plan, int ranking) {
  return plan.shared_budget ? blockIdx.z * c.config.rankings : ranking;
}
// This thread block's range of the rescored candidates, in units of four.
__device__ inline int2 own_fours(const StepPlan& plan) {
  return share((plan.info.rescored + 3) / 4, blockIdx.x, kParts);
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

// A weight's 16-bit key: five bits of exponent and eleven of mantissa, for 2^-27 to 2^5. Smaller weights tie at 1.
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

  __device__ void add_to_global(const StepContext& c, int scope) const {
    __syncthreads();
    for (int bin = threadIdx.x; bin < kCoarseBins; bin += kSelectThreads) {
      if (bins_[bin] > 0) atomicAdd(&c.work.coarse[scope * kCoarseBins + bin], bins_[bin]);
    }
    if (blockIdx.x == 0 && threadIdx.x < kFineBins) c.work.fine[scope * kFineBins + threadIdx.x] = 0;
  }

 private:
  int* bins_;
};

// Counts the keys in the coarse bin that holds the threshold. Each thread block of a `ranking_grid` takes the keys in
// `range`, which is in units of four.
__device__ inline void refine(const StepContext& c, int scope, int wanted, const uint16_t* keys, int2 range) {
  constexpr int kBinsPerThread = kCoarseBins / kSelectThreads;
  __shared__ int fine[kFineBins + 1];
  __shared__ int2 cut;
  const int top_bin = kCoarseBins - 1 - threadIdx.x * kBinsPerThread;
  int bins[kBinsPerThread], sum = 0;
#pragma unroll
  for (int i = 0; i < kBinsPerThread; ++i) sum += bins[i] = c.work.coarse[scope * kCoarseBins + top_bin - i];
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
  if (fine[bin] > 0) atomicAdd(&c.work.fine[scope * kFineBins + bin], fine[bin]);
  c.work.reaching[part * (kFineBins + 1) + bin] = fine[kFineBins] + warp_prefix(fine[bin]);
  if (threadIdx.x > 0) return;
  c.work.reaching[part * (kFineBins + 1) + kFineBins] = fine[kFineBins];
  if (part == scope * kParts) c.work.cuts[scope] = cut;
}

// Where a top-k ends.
struct Cut {
  int key, ties;  // keys above `key` win, and so do the first `ties` that equal it
};

// Finds a scope's cut from its histograms. Each warp works it out for itself.
__device__ inline Cut find_cut(const StepContext& c, int scope) {
  const int count = c.work.fine[scope * kFineBins + kFineBins - 1 - threadIdx.x % kWarp];
  const int2 cut = c.work.cuts[scope];
  const int prefix = warp_prefix(count), holder = __ffs(__ballot_sync(kAllLanes, prefix >= cut.y)) - 1;
  return {cut.x * kFineBins + kFineBins - 1 - holder, cut.y - __shfl_sync(kAllLanes, prefix - count, holder)};
}

// A cut, and how many keys pass it or tie with it before one part.
struct Threshold : Cut {
  int above_before, tied_before;  // in the scope's earlier parts
};

// Finds the threshold for one part of a ranking, and clears the coarse histogram for its next use.
__device__ inline Threshold find_threshold(const StepContext& c, int scope, int ranking, int own) {
  constexpr int kBinsPerPart = kCoarseBins / kParts;
  const Cut cut = find_cut(c, scope);
  const int lane = threadIdx.x % kWarp, bin = cut.key & (kFineBins - 1);
  int above = 0, reached = 0;
#pragma unroll 8
  for (int part = scope * kParts + lane; part < ranking * kParts + own; part += kWarp) {
    reached += c.work.reaching[part * (kFineBins + 1) + bin];
    above += c.work.reaching[part * (kFineBins + 1) + bin + 1];
  }
  if (threadIdx.x < kBinsPerPart) c.work.coarse[ranking * kCoarseBins + own * kBinsPerPart + threadIdx.x] = 0;
  return {cut, __reduce_add_sync(kAllLanes, above), __reduce_add_sync(kAllLanes, reached - above)};
}

}  // namespace skv::cuda
