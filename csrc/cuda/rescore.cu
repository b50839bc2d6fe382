// Scoring the candidates with their stored keys, and attending the heaviest. It follows select/tokens.cpp.
#include "cuda/hot.cuh"
#include "cuda/mass.cuh"
#include "cuda/threshold.cuh"

namespace skv::cuda {
namespace {

constexpr int kRowsAtOnce = 8;
constexpr int kAttendWarps = 8;

__device__ float dot(float4 a, float4 b, float sum) { return sum + a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w; }

__device__ int contest_of(const Context& c, const Frame& frame, int ranking) {
  return frame.together ? blockIdx.z * c.plan.rankings : ranking;
}

// The fours of candidates that make up this thread block's part.
__device__ int2 own_fours(const Frame& frame) { return share((frame.note.rescored + 3) / 4, blockIdx.x, kParts); }

// A warp takes eight rows at a time, and ends with row lane % 8's score for head lane / 8.
template <Format F, int Rounds>
__global__ void __launch_bounds__(kScanWarps* kWarp) score_kernel(const __grid_constant__ Context c) {
  const Layout& layout = c.plan.layout;
  const HeadTile heads(c);
  const HotRow parts = hot_row(layout);
  const int lane = threadIdx.x % kWarp, dim = layout.dim(), total = c.work.frames[blockIdx.z].note.rescored;
  const int64_t capacity = c.step.scratch->capacity;
  const uint8_t* const* places = c.step.scratch->places + (blockIdx.z * layout.kv_heads + heads.kv_head) * capacity;
  float* scores = c.step.scratch->scores + (blockIdx.z * gridDim.y + blockIdx.y) * capacity * kHeadTile;
  float2 mass{kNoPeak, 0};
  for (int first = (blockIdx.x * kScanWarps + threadIdx.x / kWarp) * kRowsAtOnce; first < total;
       first += kScanParts * kScanWarps * kRowsAtOnce) {
    const uint8_t* rows[kRowsAtOnce];
#pragma unroll
    for (int i = 0; i < kRowsAtOnce; ++i) rows[i] = places[min(first + i, total - 1)];
    float sums[kRowsAtOnce][kHeadTile] = {};
    const auto add = [&]<Format G>(const float* queries, int offset, int channel) {
      float4 keys[kRowsAtOnce];
#pragma unroll
      for (int i = 0; i < kRowsAtOnce; ++i) keys[i] = load_four<G>(rows[i] + offset, channel, dim);
#pragma unroll
      for (int g = 0; g < kHeadTile; ++g) {
        const float4 q = __ldg(reinterpret_cast<const float4*>(queries + min(g, heads.count - 1) * dim + channel));
#pragma unroll
        for (int i = 0; i < kRowsAtOnce; ++i) sums[i][g] = dot(q, keys[i], sums[i][g]);
      }
    };
#pragma unroll
    for (int round = 0; round < Rounds; ++round) {
      const int channel = round * kRound + 4 * lane;
      if (channel >= dim) continue;
      add.template operator()<F>(c.work.rotated + heads.first * dim, 0, channel);
      if (layout.transform)
        add.template operator()<Format::FP16>(c.work.queries + heads.first * dim, parts.mean, channel);
    }
    float score = 0;
#pragma unroll
    for (int i = 0; i < kRowsAtOnce; ++i) {
      const float sum = warp_sum_each(sums[i]);
      if (lane % kRowsAtOnce == i) score = sum;
    }
    if (first + lane % kRowsAtOnce >= total) continue;
    if (c.step.softcap != 0) score = tanhf(score / c.step.softcap) * c.step.softcap;
    scores[(first + lane % kRowsAtOnce) * kHeadTile + lane / kRowsAtOnce] = score *= kLog2e;
    add_mass(mass, score, 1);
  }
  for (int step = 1; step < kRowsAtOnce; step *= 2) {
    add_mass(mass, __shfl_xor_sync(kAllLanes, mass.x, step), __shfl_xor_sync(kAllLanes, mass.y, step));
  }
  store_masses(c, heads, mass);
}

// A candidate's softmax weight, summed over the heads. It also notes where the sample lies.
__global__ void __launch_bounds__(kSelectThreads) reweigh_kernel(const __grid_constant__ Context c) {
  extern __shared__ float lse[];
  __shared__ int bins[kCoarseBins];
  const Layout& layout = c.plan.layout;
  const Frame frame = c.work.frames[blockIdx.z];
  const Scratch scratch = *c.step.scratch;
  const int ranking = own_ranking(), members = layout.kv_heads / c.plan.rankings;
  const int group = layout.group(), stride = head_tiles(layout.group());
  const Histogram histogram(bins);
  find_lse(c, ranking, true, lse);
  __syncthreads();
  const int2 fours = own_fours(frame);
  for (int i = 4 * fours.x + threadIdx.x; i < 4 * fours.y; i += kSelectThreads) {
    const int position = i < frame.note.rescored ? scratch.nominated[ranking * scratch.capacity + i] : 0;
    float weight = 0;
    for (int member = 0; i < frame.note.rescored && member < members; ++member) {
#pragma unroll 4
      for (int g = 0; g < group; ++g) {
        const int64_t tile = (ranking * members + member) * stride + g / kHeadTile;
        const float score = scratch.scores[(tile * scratch.capacity + i) * kHeadTile + g % kHeadTile];
        weight += exp2f(score - lse[member * group + g]);
      }
    }
    histogram.add(scratch.exact_keys[ranking * scratch.capacity + i] = i < frame.note.rescored ? key_of(weight) : 0);
    if (frame.remainder.holds(position))
      scratch.sampled[ranking * scratch.capacity + frame.remainder.stratum(position)] = i;
  }
  histogram.hand_in(c, contest_of(c, frame, ranking));
}

__global__ void __launch_bounds__(kSelectThreads) cut_kernel(const __grid_constant__ Context c) {
  const Frame frame = c.work.frames[blockIdx.z];
  const int ranking = own_ranking();
  const uint16_t* keys = c.step.scratch->exact_keys + ranking * c.step.scratch->capacity;
  const int wanted = (frame.note.chosen - frame.remainder.count) * (frame.together ? c.plan.rankings : 1);
  if (wanted > 0) refine(c, contest_of(c, frame, ranking), wanted, keys, own_fours(frame));
}

// A warp's running softmax over its winners, for four heads. A lane holds four channels of each round.
template <int Rounds>
struct Running {
  float4 weighted[kHeadTile][Rounds] = {};
  float peak[kHeadTile] = {kNoPeak, kNoPeak, kNoPeak, kNoPeak};
  float total[kHeadTile] = {};  // of this lane's own rows

  // Turns the lanes' scores into weights, and rescales what it has if a peak rose.
  __device__ float4 soften(float4 scores, bool won) {
    float x[kHeadTile] = {scores.x, scores.y, scores.z, scores.w};
#pragma unroll
    for (int g = 0; g < kHeadTile; ++g) {
      const float top = fmaxf(peak[g], warp_max(won ? x[g] : kNoPeak)), shrink = exp2f(peak[g] - top);
      x[g] = won ? exp2f(x[g] - top) : 0;
      total[g] = total[g] * shrink + x[g];
      peak[g] = top;
#pragma unroll
      for (float4& sum : weighted[g]) sum = {sum.x * shrink, sum.y * shrink, sum.z * shrink, sum.w * shrink};
    }
    return {x[0], x[1], x[2], x[3]};
  }

  __device__ void add(int round, float4 weights, float4 value) {
    const float w[kHeadTile] = {weights.x, weights.y, weights.z, weights.w};
#pragma unroll
    for (int g = 0; g < kHeadTile; ++g) {
      float4& sum = weighted[g][round];
      sum = {sum.x + w[g] * value.x, sum.y + w[g] * value.y, sum.z + w[g] * value.z, sum.w + w[g] * value.w};
    }
  }

  // Merges the thread block's warps into one partial result per head.
  __device__ void hand_in(const Context& c, const HeadTile& heads) const {
    __shared__ float4 sums[kAttendWarps][kHeadTile][Rounds * kWarp];
    __shared__ float2 masses[kAttendWarps][kHeadTile];
    const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp, dim = c.plan.layout.dim();
#pragma unroll
    for (int g = 0; g < kHeadTile; ++g) {
      const float all = warp_sum(total[g]);
      if (lane == 0) masses[warp][g] = {peak[g], all};
#pragma unroll
      for (int round = 0; round < Rounds; ++round) sums[warp][g][round * kWarp + lane] = weighted[g][round];
    }
    __syncthreads();
    for (int i = threadIdx.x; i < heads.count * dim; i += blockDim.x) {
      const int g = i / dim, channel = i % dim;
      float top = kNoPeak, sum = 0, all = 0;
      for (int w = 0; w < kAttendWarps; ++w) top = fmaxf(top, masses[w][g].x);
      for (int w = 0; w < kAttendWarps; ++w) {
        const float factor = exp2f(masses[w][g].x - top);
        sum += factor * reinterpret_cast<const float*>(sums[w][g])[channel];
        all += factor * masses[w][g].y;
      }
      float* out = c.work.partials + ((heads.first + g) * kPartials + kRowParts + blockIdx.x) * (dim + 2);
      out[channel] = sum;
      if (channel == 0) out[dim] = top, out[dim + 1] = all;
    }
  }
};

// The first kParts thread blocks attend the heaviest candidates, and the others the sample.
template <Format F, int Rounds>
__global__ void __launch_bounds__(kAttendWarps* kWarp, Rounds == 1 ? 3 : 1)
    gather_kernel(const __grid_constant__ Context c) {
  __shared__ const uint8_t* rows[kAttendWarps][kWarp];  // each warp's winners
  __shared__ float4 weights[kAttendWarps][kWarp];
  const Frame frame = c.work.frames[blockIdx.z];
  const Scratch scratch = *c.step.scratch;
  if (frame.note.chosen == 0) return;
  const Layout& layout = c.plan.layout;
  const HeadTile heads(c);
  const HotRow parts = hot_row(layout);
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp, head = blockIdx.z * layout.kv_heads + heads.kv_head;
  const int ranking = head / (layout.kv_heads / c.plan.rankings);
  const float4* scores =
      reinterpret_cast<float4*>(scratch.scores) + (blockIdx.z * gridDim.y + blockIdx.y) * scratch.capacity;
  const int part = min(static_cast<int>(blockIdx.x), kParts - 1), turn = static_cast<int>(blockIdx.x) - kParts;
  const bool samples = turn >= 0;
  const Threshold threshold = find_threshold(c, contest_of(c, frame, ranking), ranking, part);
  const int2 fours = own_fours(frame);
  const int begin = samples ? 0 : 4 * fours.x;
  const int end = samples ? (frame.remainder.count - turn + kSampleParts - 1) / kSampleParts
                          : min(4 * fours.y, frame.note.rescored);
  const uint32_t earlier = (1u << lane) - 1;
  Running<Rounds> running;
  for (int first = begin, tied = threshold.tied_before; first < end; first += blockDim.x) {
    const int item = first + (samples ? lane * kAttendWarps + warp : threadIdx.x);  // a sample is spread over the warps
    uint32_t i = min(item, end - 1);
    if (samples) {  // in a failed step the entry may be anything
      i = std::min<uint32_t>(scratch.sampled[ranking * scratch.capacity + i * kSampleParts + turn],
                             frame.note.rescored - 1);
    }
    const bool mine = item < end;
    const int key = mine ? scratch.exact_keys[ranking * scratch.capacity + i] : 0;
    const uint8_t* place = scratch.places[head * scratch.capacity + i];
    const float4 score = scores[i];
    const uint32_t ties = __ballot_sync(kAllLanes, key == threshold.key);
    const int2 all_ties = over_warps<kAttendWarps>(__popc(ties));
    const bool heavy =
        key > threshold.key || (key == threshold.key && tied + all_ties.x + __popc(ties & earlier) < threshold.ties);
    const bool light = mine && key < threshold.key, won = samples ? light : heavy;
    tied += all_ties.y;
    if (mine && !samples && heads.first % (layout.q_heads / c.plan.rankings) == 0) {
      const int position = scratch.nominated[ranking * scratch.capacity + i];
      scratch.chosen[ranking * scratch.capacity + i] =
          heavy || (light && frame.remainder.holds(position)) ? position : -1;
    }
    const uint32_t winners = __ballot_sync(kAllLanes, won);
    const float4 weight = running.soften(score, won);
    if (won) rows[warp][__popc(winners & earlier)] = place, weights[warp][__popc(winners & earlier)] = weight;
    __syncwarp();
#pragma unroll
    for (int round = 0; round < Rounds; ++round) {
      const int channel = round * kRound + 4 * lane, count = channel < layout.dim() ? __popc(winners) : 0;
      for (int done = 0; done < count; done += kRowsAtOnce) {
        float4 values[kRowsAtOnce];
#pragma unroll
        for (int j = 0; j < kRowsAtOnce; ++j) {
          const uint8_t* row = rows[warp][min(done + j, count - 1)];
          values[j] = load_four<F>(row + parts.value, channel, layout.dim());
        }
#pragma unroll
        for (int j = 0; j < kRowsAtOnce; ++j) {
          if (done + j < count) running.add(round, weights[warp][done + j], values[j]);
        }
      }
    }
  }
  running.hand_in(c, heads);
}

}  // namespace

void rescore(cudaStream_t stream, const Context& c) {
  const Layout& layout = c.plan.layout;
  const auto kernel =
      for_format(layout.k_format, layout.dim(), [&]<Format F, int Rounds>() { return score_kernel<F, Rounds>; });
  kernel<<<head_tile_grid(c.plan, kScanParts), kScanWarps * kWarp, 0, stream>>>(c);
  reweigh_kernel<<<ranking_grid(c.plan), kSelectThreads, lse_bytes(c.plan), stream>>>(c);
  cut_kernel<<<ranking_grid(c.plan), kSelectThreads, 0, stream>>>(c);
}

void attend_chosen(cudaStream_t stream, const Context& c) {
  const Layout& layout = c.plan.layout;
  const auto kernel =
      for_format(layout.v_format, layout.dim(), [&]<Format F, int Rounds>() { return gather_kernel<F, Rounds>; });
  kernel<<<head_tile_grid(c.plan, kParts + kSampleParts), kAttendWarps * kWarp, 0, stream>>>(c);
}

}  // namespace skv::cuda
