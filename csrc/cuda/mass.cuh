// Softmax normalizers, as a peak in base 2 and a total, gathered from the thread blocks that score.
#pragma once

#include "cuda/step.cuh"

namespace skv::cuda {

constexpr float kLog2e = 1.44269504f;
constexpr float kNoPeak = -3e38f;  // finite, so that empty parts add without making NaN

__device__ inline void add_mass(float2& mass, float peak, float total) {
  const float top = fmaxf(mass.x, peak);
  mass = {top, mass.y * exp2f(mass.x - top) + total * exp2f(peak - top)};
}

// Sums four values over the warp in six shuffles. Lanes 8 * g to 8 * g + 7 get the sum of x[g].
__device__ inline float warp_sum_each(const float (&x)[kHeadTile]) {
  const bool upper = threadIdx.x & 16, odd = threadIdx.x & 8;
  const float a = (upper ? x[2] : x[0]) + __shfl_xor_sync(kAllLanes, upper ? x[0] : x[2], 16);
  const float b = (upper ? x[3] : x[1]) + __shfl_xor_sync(kAllLanes, upper ? x[1] : x[3], 16);
  float sum = (odd ? b : a) + __shfl_xor_sync(kAllLanes, odd ? a : b, 8);
  for (int step = 4; step > 0; step /= 2) sum += __shfl_xor_sync(kAllLanes, sum, step);
  return sum;
}

// Stores a thread block's masses. Lane 8 * g of each warp brings its warp's, for head g.
__device__ inline void store_masses(const StepContext& c, const HeadTile& heads, float2 mass) {
  __shared__ float2 masses[kScanWarps][kHeadTile];
  if (threadIdx.x % 8 == 0) masses[threadIdx.x / kWarp][threadIdx.x % kWarp / 8] = mass;
  __syncthreads();
  if (threadIdx.x >= heads.count) return;
  mass = masses[0][threadIdx.x];
  for (int i = 1; i < kScanWarps; ++i) add_mass(mass, masses[i][threadIdx.x].x, masses[i][threadIdx.x].y);
  c.work.masses[(heads.first + threadIdx.x) * kMaxScanParts + blockIdx.x] = mass;
}

// Fills lse[g], in base 2, for each query head of a ranking. It is the scan's, or the `rescored` candidates'
// together with the sink's and the window's.
__device__ inline void find_lse(const StepContext& c, int ranking, bool rescored, float* lse) {
  const int heads = c.config.layout.q_heads / c.config.rankings, dim = c.config.layout.dim(),
            lane = threadIdx.x % kWarp;
  for (int g = threadIdx.x / kWarp; g < heads; g += blockDim.x / kWarp) {
    const int head = ranking * heads + g;
    float2 mass{kNoPeak, 0};
    for (int part = 0; part < (rescored ? kParts : scan_parts(c.config.layout)); part += kWarp) {
      const float2 other = c.work.masses[head * kMaxScanParts + part + lane];
      add_mass(mass, other.x, other.y);
    }
    if (rescored && lane < kRowParts) {
      const float* partial = c.work.partials + (head * kPartials + lane) * (dim + 2);
      add_mass(mass, partial[dim], partial[dim + 1]);
    }
    const float peak = warp_max(mass.x), total = warp_sum(mass.y * exp2f(mass.x - peak));
    if (lane == 0) lse[g] = peak + log2f(total);
  }
}

// The compiler reads the lse four at a time.
inline size_t lse_bytes(const DecoderConfig& config) {
  return round_up(config.layout.q_heads / config.rankings, 4) * sizeof(float);
}

}  // namespace skv::cuda
