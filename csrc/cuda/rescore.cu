// Ranking the candidates by their stored keys. It follows select/tokens.cpp.
#include "cuda/receive.cuh"
#include "cuda/score.cuh"
#include "cuda/threshold.cuh"

namespace skv::cuda {
namespace {

// Scores the rows that have just come, and sums the masses of all, in an order that hot rows do not change.
template <Format F>
__global__ void __launch_bounds__(kScanWarps* kWarp, 2) score_kernel(const __grid_constant__ StepContext c) {
  await_earlier_kernels();
  if (c.work.counters->misses == 0 && blockIdx.z == 0) {
    prefetch_weights(c, blockIdx.y * gridDim.x + blockIdx.x, gridDim.x * gridDim.y);
  }
  const HeadTile heads(c);
  const Scorer scorer(c, heads);
  float2 mass{kNoPeak, 0};  // of head lane / 8
  scorer.for_stretches(blockIdx.x, [&](int candidate, const uint8_t* place, bool missing) {
    const uint8_t* row = candidate >= 0 && missing ? place : nullptr;
    const Scores scores = scorer.score<F, 8>(row, scorer.scores(max(candidate, 0)));
    if (row) scorer.scores(candidate) = scores;
    float weights[kHeadTile], peak = 0;
#pragma unroll
    for (int g = 0; g < kHeadTile; ++g) {
      const float top = warp_max(candidate >= 0 ? scores.of[g] : kNoPeak);
      weights[g] = candidate >= 0 ? exp2f(scores.of[g] - top) : 0;
      if (threadIdx.x % kWarp / 8 == g) peak = top;
    }
    add_mass(mass, peak, warp_sum_each(weights));
  });
  store_masses(c, heads, mass);
}

// Gives each candidate a key from its exact softmax weight, summed over the heads, and records where the sample lies.
__global__ void __launch_bounds__(kSelectThreads) reweigh_kernel(const __grid_constant__ StepContext c) {
  await_earlier_kernels();
  extern __shared__ float lse[];
  __shared__ int bins[kCoarseBins];
  const Layout& layout = c.config.layout;
  const StepPlan plan = c.work.plans[blockIdx.z];
  const Scratch scratch = *c.step.scratch;
  const int ranking = own_ranking(), members = layout.kv_heads / c.config.rankings;
  const int group = layout.group(), stride = head_tiles(layout.group());
  const Histogram histogram(bins);
  find_lse(c, ranking, true, lse);
  __syncthreads();
  const int2 fours = own_fours(plan);
  for (int i = 4 * fours.x + threadIdx.x; i < 4 * fours.y; i += kSelectThreads) {
    const int position = i < plan.info.rescored ? scratch.nominated[ranking * scratch.capacity + i] : 0;
    float weight = 0;
    for (int member = 0; i < plan.info.rescored && member < members; ++member) {
#pragma unroll 4
      for (int g = 0; g < group; ++g) {
        const int64_t tile = (ranking * members + member) * stride + g / kHeadTile;
        const float score = scratch.scores[tile * scratch.capacity + i].of[g % kHeadTile];
        weight += exp2f(score - lse[member * group + g]);
      }
    }
    histogram.add(scratch.exact_keys[ranking * scratch.capacity + i] = i < plan.info.rescored ? key_of(weight) : 0);
    if (plan.remainder.holds(position))
      scratch.sampled[ranking * scratch.capacity + plan.remainder.stratum(position)] = i;
  }
  histogram.add_to_global(c, scope_of(c, plan, ranking));
}

__global__ void __launch_bounds__(kSelectThreads) cut_kernel(const __grid_constant__ StepContext c) {
  await_earlier_kernels();
  const StepPlan plan = c.work.plans[blockIdx.z];
  const int ranking = own_ranking();
  const uint16_t* keys = c.step.scratch->exact_keys + ranking * c.step.scratch->capacity;
  const int wanted = (plan.info.chosen - plan.remainder.count) * (plan.shared_budget ? c.config.rankings : 1);
  if (wanted > 0) refine(c, scope_of(c, plan, ranking), wanted, keys, own_fours(plan));
}

}  // namespace

void rescore(cudaStream_t stream, const StepContext& c) {
  const auto kernel = for_format(c.config.layout.k_format, [&]<Format F>() { return score_kernel<F>; });
  launch(kernel, head_tile_grid(c.config, kParts), kScanWarps * kWarp, 0, stream, c);
  launch(reweigh_kernel, ranking_grid(c.config), kSelectThreads, lse_bytes(c.config), stream, c);
  launch(cut_kernel, ranking_grid(c.config), kSelectThreads, 0, stream, c);
}

}  // namespace skv::cuda
