// Attending the heaviest candidates and the sample, or for a dense step, whole blocks.
#include "cuda/hot.cuh"
#include "cuda/receive.cuh"
#include "cuda/score.cuh"
#include "cuda/threshold.cuh"

namespace skv::cuda {
namespace {

constexpr int kRowsAtOnce = 8;
constexpr int kAttendWarps = 8;

// A rescored token: its ranking key, position, value row and scores.
struct Candidate {
  int key, position;
  const uint8_t* value;
  Scores scores;
};

// Reads one head tile's candidates from the scratch memory.
struct Candidates {
  __device__ Candidates(const StepContext& c, const HeadTile& heads)
      : scratch(*c.step.scratch),
        head(heads.b * c.config.layout.kv_heads + heads.kv_head),
        ranking(head / (c.config.layout.kv_heads / c.config.rankings)),
        tile(heads.index),
        value_offset(hot_row(c.config.layout).value) {}

  __device__ int64_t ranked(int i) const { return ranking * scratch.capacity + i; }
  __device__ Candidate operator[](int i) const {
    return {scratch.exact_keys[ranked(i)], scratch.nominated[ranked(i)],
            scratch.places[head * scratch.capacity + i] + value_offset, scratch.scores[tile * scratch.capacity + i]};
  }

  const Scratch scratch;
  const int head, ranking, tile, value_offset;
};

// A warp's running softmax, for four heads. A lane holds four channels of each round.
template <Format F, int Rounds>
class RunningSoftmax {
 public:
  // Attends the candidates of the lanes that have `won`.
  __device__ void attend(const Layout& layout, const Candidate& candidate, bool won) {
    __shared__ const uint8_t* rows[kAttendWarps][kWarp];
    __shared__ Scores weights[kAttendWarps][kWarp];
    const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
    const uint32_t winners = __ballot_sync(kAllLanes, won);
    const int turn = __popc(winners & ((1u << lane) - 1));
    const Scores weight = scores_to_weights(candidate.scores, won);
    attended_ += __popc(winners);
    if (won) rows[warp][turn] = candidate.value, weights[warp][turn] = weight;
    __syncwarp();
#pragma unroll
    for (int round = 0; round < Rounds; ++round) {
      const int channel = round * kRound + 4 * lane, count = channel < layout.dim() ? __popc(winners) : 0;
#pragma unroll 1  // the code is fetched anew in each layer, so a long loop would be slower
      for (int done = 0; done < count; done += kRowsAtOnce) {
        float4 values[kRowsAtOnce];
#pragma unroll
        for (int j = 0; j < kRowsAtOnce; ++j) {
          values[j] = load_four<F>(rows[warp][min(done + j, count - 1)], channel, layout.dim());
        }
#pragma unroll
        for (int j = 0; j < kRowsAtOnce; ++j) {
          if (done + j < count) add(round, weights[warp][done + j], values[j]);
        }
      }
    }
    __syncwarp();
  }

  // Merges the thread block's warps into one partial result per head.
  __device__ void store_partials(const StepContext& c, const HeadTile& heads) const {
    __shared__ float4 sums[kAttendWarps][kHeadTile][kWarp];
    __shared__ float2 masses[kAttendWarps][kHeadTile];
    __shared__ int attended[kAttendWarps];
    const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp, dim = c.config.layout.dim();
    if (lane == 0) attended[warp] = attended_;
#pragma unroll
    for (int g = 0; g < kHeadTile; ++g) {
      const float all = warp_sum(total_[g]);
      if (lane == 0) masses[warp][g] = {peak_[g], all};
    }
#pragma unroll
    for (int round = 0; round < Rounds; ++round) {
      if (round > 0) __syncthreads();
#pragma unroll
      for (int g = 0; g < kHeadTile; ++g) sums[warp][g][lane] = weighted_[g][round];
      __syncthreads();
      for (int i = threadIdx.x; i < heads.count * kRound; i += blockDim.x) {
        const int g = i / kRound, channel = round * kRound + i % kRound;
        if (channel >= dim) continue;
        float top = kNoPeak, sum = 0, all = 0;
        for (int w = 0; w < kAttendWarps; ++w) top = fmaxf(top, masses[w][g].x);
        for (int w = 0; w < kAttendWarps; ++w) {
          const float factor = exp2f(masses[w][g].x - top);
          sum += factor * reinterpret_cast<const float*>(sums[w][g])[i % kRound];
          all += factor * masses[w][g].y;
        }
        const int part = (heads.first + g) * kPartials + kRowParts + blockIdx.x;
        float* out = c.work.partials + part * (dim + 2);
        out[channel] = sum;
        if (channel > 0) continue;
        int rows = 0;
        for (int own : attended) rows += own;
        out[dim] = top, out[dim + 1] = all, c.work.attended[part] = rows;
      }
    }
  }

 private:
  // Turns the lanes' scores into weights, and rescales what it has if a peak rose.
  __device__ Scores scores_to_weights(Scores x, bool won) {
#pragma unroll
    for (int g = 0; g < kHeadTile; ++g) {
      const float top = fmaxf(peak_[g], warp_max(won ? x.of[g] : kNoPeak)), shrink = exp2f(peak_[g] - top);
      x.of[g] = won ? exp2f(x.of[g] - top) : 0;
      total_[g] = total_[g] * shrink + x.of[g];
      peak_[g] = top;
#pragma unroll
      for (float4& sum : weighted_[g]) sum = {sum.x * shrink, sum.y * shrink, sum.z * shrink, sum.w * shrink};
    }
    return x;
  }

  __device__ void add(int round, Scores weights, float4 value) {
#pragma unroll
    for (int g = 0; g < kHeadTile; ++g) {
      const float w = weights.of[g];
      float4& sum = weighted_[g][round];
      sum = {sum.x + w * value.x, sum.y + w * value.y, sum.z + w * value.z, sum.w + w * value.w};
    }
  }

  float4 weighted_[kHeadTile][Rounds] = {};
  float peak_[kHeadTile] = {kNoPeak, kNoPeak, kNoPeak, kNoPeak};
  float total_[kHeadTile] = {};  // of this lane's own rows
  int attended_ = 0;             // by the whole warp
};

// Attends this thread block's share of the top-k candidates. A sampled token at the threshold is attended either way,
// so it is attended here, and counts once.
template <class Softmax>
__device__ void attend_heaviest(const StepContext& c, const StepPlan& plan, const HeadTile& heads, Softmax& running) {
  const Candidates candidates(c, heads);
  const int2 fours = own_fours(plan);
  const int begin = 4 * fours.x, end = min(4 * fours.y, plan.info.rescored), last = plan.info.rescored - 1;
  Candidate candidate = candidates[min(begin + static_cast<int>(threadIdx.x), last)];  // while the threshold is found
  const Threshold threshold = find_threshold(c, scope_of(c, plan, candidates.ranking), candidates.ranking, blockIdx.x);
  for (int first = begin, tied = threshold.tied_before;;) {
    const int i = first + threadIdx.x;
    const bool mine = i < end, tie = mine && candidate.key == threshold.key;
    const uint32_t ties = __ballot_sync(kAllLanes, tie);
    const int2 all_ties = over_warps<kAttendWarps>(__popc(ties));
    const bool in_time = tied + all_ties.x + __popc(ties & ((1u << threadIdx.x % kWarp) - 1)) < threshold.ties;
    const bool sampled = plan.remainder.holds(candidate.position);
    const bool won = tie ? in_time || sampled : mine && candidate.key > threshold.key;
    tied += all_ties.y;
    if (mine && heads.first % (c.config.layout.q_heads / c.config.rankings) == 0) {
      candidates.scratch.chosen[candidates.ranked(i)] = won || sampled ? candidate.position : -1;
    }
    running.attend(c.config.layout, candidate, won);
    if ((first += blockDim.x) >= end) return;
    candidate = candidates[min(first + static_cast<int>(threadIdx.x), last)];
  }
}

// Attends the sampled tokens below the threshold, of every kSampleParts-th stratum. They are spread over the warps.
template <class Softmax>
__device__ void attend_sample(const StepContext& c, const StepPlan& plan, const HeadTile& heads, Softmax& running) {
  const Candidates candidates(c, heads);
  const int cut = find_cut(c, scope_of(c, plan, candidates.ranking)).key;
  const int own = (threadIdx.x % kWarp * kAttendWarps + threadIdx.x / kWarp) * kSampleParts + blockIdx.x - kParts;
  for (int first = 0; first < plan.remainder.count; first += kSampleParts * kAttendWarps * kWarp) {
    const bool mine = first + own < plan.remainder.count;
    const uint32_t i = mine ? candidates.scratch.sampled[candidates.ranked(first + own)] : 0;
    const Candidate candidate = candidates[std::min<uint32_t>(i, plan.info.rescored - 1)];  // garbage if a step failed
    running.attend(c.config.layout, candidate, mine && candidate.key < cut);
  }
}

template <Format F, int Rounds>
__global__ void __launch_bounds__(kAttendWarps* kWarp, Rounds == 1   ? 3
                                                       : Rounds == 2 ? 2
                                                                     : 1)
    attend_kernel(const __grid_constant__ StepContext c) {
  await_earlier_kernels();
  static_assert(kAttendWarps * kWarp == kReceiveThreads);
  if (blockIdx.x == kParts + kSampleParts) {  // a spare thread block
    if (blockIdx.y + blockIdx.z == 0) receive_answer(c);
    return;
  }
  const StepPlan plan = c.work.plans[blockIdx.z];
  if (plan.info.chosen == 0) return;
  const HeadTile heads(c);
  RunningSoftmax<F, Rounds> running;
  blockIdx.x < kParts ? attend_heaviest(c, plan, heads, running) : attend_sample(c, plan, heads, running);
  running.store_partials(c, heads);
}

// Each warp takes 32 tokens of the blocks at a time, one for each lane.
template <Format F, int Rounds>
__global__ void __launch_bounds__(kAttendWarps* kWarp, Rounds == 1 ? 2 : 1)
    blocks_kernel(const __grid_constant__ StepContext c) {
  await_earlier_kernels();
  static_assert(kAttendWarps == kScanWarps);
  const Layout& layout = c.config.layout;
  const int end = c.work.plans[blockIdx.z].blocks * layout.block_len;
  if (end == 0) return;
  const HeadTile heads(c);
  const GraphSlot slot = c.step.slots[heads.b];
  const Scorer scorer(c, heads);
  RunningSoftmax<F, Rounds> running;
  for (int position = blockIdx.x * blockDim.x + threadIdx.x; position < end; position += gridDim.x * blockDim.x) {
    const int64_t token =
        int64_t{slot.block_table[1 + position / layout.block_len]} * layout.block_len + position % layout.block_len;
    const int64_t at = (token * layout.kv_heads + heads.kv_head) * row_bytes(F, layout.dim());
    prefetch_together(slot.blocks[1] + at, row_bytes(F, layout.dim()), 0, 1);
    running.attend(layout, {0, position, slot.blocks[1] + at, scorer.score<F, 8>(slot.blocks[0] + at, {})}, true);
  }
  running.store_partials(c, heads);
}

}  // namespace

void attend_blocks(cudaStream_t stream, const StepContext& c) {
  const auto kernel = for_format(c.step.k.format, [&]<Format F>() {
    constexpr Format kPlain = is_quantized(F) ? Format::FP32 : F;  // a model's type is never quantized
    return for_rounds(c.config.layout.dim(), [&]<int Rounds>() { return blocks_kernel<kPlain, Rounds>; });
  });
  launch(kernel, head_tile_grid(c.config, kParts), kAttendWarps * kWarp, 0, stream, c);
}

void attend_chosen(cudaStream_t stream, const StepContext& c) {
  const auto kernel = for_format(c.config.layout.v_format, [&]<Format F>() {
    return for_rounds(c.config.layout.dim(), [&]<int Rounds>() { return attend_kernel<F, Rounds>; });
  });
  launch(kernel, head_tile_grid(c.config, kParts + kSampleParts + 1), kAttendWarps * kWarp, 0, stream, c);
}

}  // namespace skv::cuda
