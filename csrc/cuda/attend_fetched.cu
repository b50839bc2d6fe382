// An extend step's attention: all its queries over the fetched rows and those on the device.
//
// A thread block decodes a few rows at a time into shared memory, and each warp takes 16 queries through them on the
// tensor cores. TF32 has float16's precision with float32's range, so it serves every format and dtype.
#include "cuda/extend.cuh"
#include "cuda/hot.cuh"
#include "cuda/threshold.cuh"
#include "cuda/window.cuh"

namespace skv::cuda {
namespace {

constexpr int kWarps = 8, kThreads = kWarps * kWarp;
constexpr int kWarpQueries = 16;
// A warp's registers hold the queries and sums of two rounds. With more, queries are read anew each time, and each of
// several thread blocks sums a slice of the values' channels.
constexpr int kHeldRounds = 2;
SKV_SHARED int slices_of(int rounds) { return ceil_div(rounds, kHeldRounds); }

// A row to attend. A position of -1 is none, and without a place the row is resident or one of the step's own.
struct RowSource {
  int position;
  const uint8_t* place;
};

// The rows of one part of one KV head: a share of the fetched ones, a half of the sample, or those on the device.
class PartRows {
 public:
  __device__ PartRows(const StepContext& c, const StepPlan& plan, int parts, int part, int kv_head)
      : layout_(c.config.layout), plan_(plan), kind_(part - parts) {
    const Scratch& scratch = *c.step.scratch;
    const int ranking = kv_head / (layout_.kv_heads / c.config.rankings);
    nominated_ = scratch.nominated + ranking * scratch.capacity;
    places_ = scratch.places + kv_head * scratch.capacity;
    pooled_ = scratch.pooled + ranking * scratch.tiles * kTile;
    cut_ = plan.remainder.count > 0 ? find_cut(c, ranking).key : 0;
    range = kind_ < 0   ? share(plan.info.rescored, part, parts)
            : kind_ < 2 ? int2{0, (plan.remainder.count + 1) / 2}
                        : int2{0, plan.info.sink_end + plan.info.past + plan.info.tokens - plan.info.recent_begin};
  }

  __device__ RowSource operator[](int i) const {
    if (i >= range.y) return {-1};
    if (kind_ == 2) return {i < plan_.info.sink_end ? i : plan_.info.recent_begin + i - plan_.info.sink_end};
    if (kind_ < 0) return only_sampled(nominated_[i]) ? RowSource{-1} : RowSource{nominated_[i], places_[i]};
    const int position = plan_.remainder.token(2 * i + kind_);
    if (position < 0 || !only_sampled(position)) return {-1};
    int low = 0;
    for (int high = plan_.info.rescored - 1; low < high;) {
      const int middle = (low + high) / 2;
      nominated_[middle] < position ? low = middle + 1 : high = middle;
    }
    return {position, places_[low]};
  }

  int2 range;

 private:
  // Whether a token was fetched for the sample alone, and is too light to have been chosen.
  __device__ bool only_sampled(int position) const {
    if (position >= plan_.high || !plan_.remainder.holds(position)) return false;
    return key_of(pooled_[layout_.tile_index(position) * kTile + position - layout_.tile_begin(position)]) < cut_;
  }

  const Layout& layout_;
  const StepPlan& plan_;
  const int kind_;  // negative for fetched rows, then the two halves, then 2
  const int32_t* nominated_;
  const uint8_t* const* places_;
  const float* pooled_;
  int cut_;
};

// A row in a warp: each lane has four channels of each round.
template <int Rounds>
struct WarpRow {
  float4 x[Rounds] = {};

  static __device__ int channel(int round) { return round * kRound + threadIdx.x % kWarp * 4; }

  template <Format F>
  __device__ void add(const uint8_t* row, int dim) {
#pragma unroll
    for (int round = 0; round < Rounds; ++round) {
      if (channel(round) < dim) x[round] = plus(x[round], load_four<F>(row, channel(round), dim), 1);
    }
  }

  __device__ void load(const Tensor& rows, int row, int head, int head_dim) {
#pragma unroll
    for (int round = 0; round < Rounds; ++round) {
      const auto at = [&](int i) { return get(rows, row, head, channel(round) + i, head_dim); };
      x[round] = {at(0), at(1), at(2), at(3)};
    }
  }

  // Kernels::rotate, which is its own inverse.
  __device__ void rotate(int dim) {
    const int span = dim & -dim;
#pragma unroll
    for (float4& v : x) {
      v = {v.x + v.y, v.x - v.y, v.z + v.w, v.z - v.w};
      v = {v.x + v.z, v.y + v.w, v.x - v.z, v.y - v.w};
      for (int lanes = 1; lanes < min(span / 4, kWarp); lanes *= 2) {
        const auto theirs = [&](float own) { return __shfl_xor_sync(kAllLanes, own, lanes); };
        v = plus({theirs(v.x), theirs(v.y), theirs(v.z), theirs(v.w)}, v, threadIdx.x & lanes ? -1 : 1);
      }
      v = plus({}, v, rsqrtf(span));
    }
#pragma unroll
    for (int step = 1; step < Rounds; step *= 2) {
#pragma unroll
      for (int round = 0; round < Rounds; ++round) {
        if (step * kRound >= span || round & step) continue;
        const float4 a = x[round], b = x[round | step];
        x[round] = plus(a, b, 1), x[round | step] = plus(a, b, -1);
      }
    }
  }

  static __device__ float4 plus(float4 a, float4 b, float factor) {
    return {a.x + factor * b.x, a.y + factor * b.y, a.z + factor * b.z, a.w + factor * b.w};
  }
};

__device__ uint32_t to_tf32(float x) {
  uint32_t bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
  return bits;
}

// sums += a b, of [16, 8] by [8, 8]. Lane 4 * r + t brings a's columns t and t + 4 of rows r and r + 8, and b's rows t
// and t + 4 of column r. Its sums are columns 2 * t and the next, of rows r and r + 8.
__device__ void multiply_add(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// Decoded keys and values in shared memory. The padding of a row keeps both products' reads off each other's banks.
template <int Rounds>
struct RowTile {
  static constexpr int kRows = 32 / Rounds, kEach = kRows / kWarps;
  alignas(16) uint32_t rows[2][kRows][Rounds * kRound + 4];

  __device__ void fill(const StepContext& c, int past, int kv_head, const RowSource* sources) {
    const Layout& layout = c.config.layout;
    const int first = threadIdx.x / kWarp * kEach, dim = layout.dim();
    WarpRow<Rounds> own[2][kEach];
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      for_format(which ? layout.v_format : layout.k_format, [&]<Format F>() {
#pragma unroll
        for (int i = 0; i < kEach; ++i) {
          const uint8_t* place = sources[first + i].place;
          if (place) own[which][i].template add<F>(place + which * hot_row(layout).value, dim);
        }
      });
    }
#pragma unroll
    for (int j = 0; j < 2 * kEach; ++j) {
      const int which = j / kEach, i = j % kEach;
      const auto [position, place] = sources[first + i];
      WarpRow<Rounds>& row = own[which][i];
      if (place && layout.transform) {
        row.rotate(dim);
        if (which == 0) row.template add<Format::FP16>(place + hot_row(layout).mean, dim);
      } else if (!place && position >= 0) {
        const bool fresh = position >= past, sink = position < c.work.plans->info.sink_end;
        row.load(fresh ? (which ? c.step.v : c.step.k) : resident(c, 0, which),
                 fresh  ? position - past
                 : sink ? position
                        : ring_index(c, position),
                 kv_head, layout.head_dim);
      }
#pragma unroll
      for (int round = 0; round < Rounds; ++round) {
        const float4 x = row.x[round];
        *reinterpret_cast<uint4*>(&rows[which][first + i][row.channel(round)]) = {to_tf32(x.x), to_tf32(x.y),
                                                                                  to_tf32(x.z), to_tf32(x.w)};
      }
    }
  }
};

// A warp's running softmax for 16 queries. Lane 4 * r + t works on queries r and r + 8, which it calls 0 and 1.
template <int Rounds>
class WarpSoftmax {
 public:
  __device__ WarpSoftmax(const StepContext& c, const ExtendContext& e, const StepInfo& info, int kv_head, int first)
      : c_(c), dim_(c.config.layout.dim()), r_(threadIdx.x % kWarp / 4), t_(threadIdx.x % 4), first_(first + r_) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int index = min(first_ + 8 * i, info.tokens * e.group - 1);
      queries_[i] = e.query(c.config.layout, kv_head, index);
      position_[i] = info.past + index / e.group;
    }
#pragma unroll
    for (int step = 0; kSlices == 1 && step < kSteps; ++step) load_queries(step, q_[step]);
  }

  __device__ void attend(const RowTile<Rounds>& tile, const RowSource* sources) {
    float scores[kEights][4] = {};
#pragma unroll kSteps
    for (int step = 0; step < kSlices * kSteps; ++step) {
      uint32_t (&q)[4] = q_[kSlices == 1 ? step : 0];
      if (kSlices > 1) load_queries(step, q);
#pragma unroll
      for (int n = 0; n < kEights; ++n) {
        const uint32_t* key = &tile.rows[0][8 * n + r_][8 * step + t_];
        if (8 * step < dim_) multiply_add(scores[n], q, key[0], key[4]);
      }
    }
    scores_to_weights(scores, sources);
#pragma unroll
    for (int n = 0; n < kEights; ++n) {  // a lane's weights stay put if rows 2 * t and the next stand for t and t + 4
      const uint32_t weights[4] = {to_tf32(scores[n][0]), to_tf32(scores[n][2]), to_tf32(scores[n][1]),
                                   to_tf32(scores[n][3])};
      const auto* values = &tile.rows[1][8 * n + 2 * t_];
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const int channel = slice() + 8 * step;
        if (channel < dim_) multiply_add(sums_[step], weights, values[0][channel + r_], values[1][channel + r_]);
      }
    }
  }

  __device__ void store_partials(const ExtendContext& e, int queries, int kv_head, int part) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      float total = total_[i] + __shfl_xor_sync(kAllLanes, total_[i], 1);
      total += __shfl_xor_sync(kAllLanes, total, 2);
      if (first_ + 8 * i >= queries) continue;
      float2* out = reinterpret_cast<float2*>(e.partial(c_.config.layout, kv_head, first_ + 8 * i, part));
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const int channel = slice() + 8 * step;
        if (channel < dim_) out[channel / 2 + t_] = {sums_[step][2 * i], sums_[step][2 * i + 1]};
      }
      if (t_ == 0 && slice() == 0) out[dim_ / 2] = {peak_[i], total};
    }
  }

 private:
  static constexpr int kSlices = slices_of(Rounds), kSteps = Rounds / kSlices * kRound / 8;
  static constexpr int kEights = RowTile<Rounds>::kRows / 8;

  // The first of this thread block's value channels.
  static __device__ int slice() { return blockIdx.x % kSlices * 8 * kSteps; }

  __device__ void load_queries(int step, uint32_t (&q)[4]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) q[i] = 8 * step < dim_ ? to_tf32(queries_[i % 2][8 * step + t_ + i / 2 * 4]) : 0;
  }

  // Masks the scores, turns them into weights, and rescales the sums to the new peaks.
  __device__ void scores_to_weights(float (&scores)[kEights][4], const RowSource* sources) {
    const float cap = c_.step.softcap;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int earliest = c_.step.params.sliding > 0 ? max(0, position_[i] + 1 - c_.step.params.sliding) : 0;
      float top = peak_[i];
#pragma unroll
      for (int j = 0; j < 2 * kEights; ++j) {
        const int position = sources[j / 2 * 8 + 2 * t_ + j % 2].position;
        float& score = scores[j / 2][2 * i + j % 2];
        if (cap != 0) score = tanhf(score / cap) * cap;
        score = position >= earliest && position <= position_[i] ? score * kLog2e : -INFINITY;
        top = fmaxf(top, score);
      }
      top = fmaxf(top, __shfl_xor_sync(kAllLanes, top, 1));
      top = fmaxf(top, __shfl_xor_sync(kAllLanes, top, 2));
      const float shrink = exp2f(peak_[i] - top);
      peak_[i] = top;
      total_[i] *= shrink;
#pragma unroll
      for (int j = 0; j < 2 * kEights; ++j) {
        float& score = scores[j / 2][2 * i + j % 2];
        total_[i] += score = exp2f(score - top);
      }
#pragma unroll
      for (float (&sums)[4] : sums_) sums[2 * i] *= shrink, sums[2 * i + 1] *= shrink;
    }
  }

  const StepContext& c_;
  const int dim_, r_, t_, first_;
  int position_[2];
  const float* queries_[2];
  uint32_t q_[kSlices == 1 ? kSteps : 1][4];
  float sums_[kSteps][4] = {}, peak_[2] = {kNoPeak, kNoPeak}, total_[2] = {};  // a total is of this lane's own rows
};

// The grid is: KV heads' slices, tiles of queries, and parts, so that the long parts start first. After a failure the
// places may be anything.
template <int Rounds>
__global__ void __launch_bounds__(kThreads, 1)
    attend_fetched_kernel(const __grid_constant__ StepContext c, const __grid_constant__ ExtendContext e) {
  await_earlier_kernels();
  __shared__ RowTile<Rounds> tile;
  __shared__ RowSource sources[kThreads];
  const StepPlan plan = *c.work.plans;
  const int kv_head = blockIdx.x / slices_of(Rounds), part = blockIdx.z, queries = plan.info.tokens * e.group;
  if (!c.work.counters->answered || blockIdx.y * kWarps * kWarpQueries >= queries) return;
  const int first_query = (blockIdx.y * kWarps + threadIdx.x / kWarp) * kWarpQueries;
  const PartRows rows(c, plan, e.parts, part, kv_head);
  WarpSoftmax<Rounds> softmax(c, e, plan.info, kv_head, first_query);
  for (int first = rows.range.x; first < rows.range.y; first += kThreads) {
    sources[threadIdx.x] = rows[first + threadIdx.x];
    __syncthreads();
    for (int done = 0; done < min(kThreads, rows.range.y - first); done += tile.kRows) {
      tile.fill(c, plan.info.past, kv_head, sources + done);
      __syncthreads();
      if (first_query < queries) softmax.attend(tile, sources + done);
      __syncthreads();
    }
  }
  softmax.store_partials(e, queries, kv_head, part);
}

}  // namespace

void attend_fetched(cudaStream_t stream, const StepContext& c, const ExtendContext& e) {
  for_rounds(c.config.layout.dim(), [&]<int Rounds>() {
    const dim3 grid(c.config.layout.kv_heads * slices_of(Rounds), ceil_div(e.tokens * e.group, kWarps * kWarpQueries),
                    e.parts + kOtherParts);
    launch(attend_fetched_kernel<Rounds>, grid, kThreads, 0, stream, c, e);
  });
}

}  // namespace skv::cuda
