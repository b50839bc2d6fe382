// Scoring candidates with their stored keys. The hot ones are scored while the others are on their way, by the same
// arithmetic.
#pragma once

#include "cuda/hot.cuh"
#include "cuda/mass.cuh"

namespace skv::cuda {

// A thread block's view of one head tile's candidates. Its warps take them in stretches, with one for each lane.
class Scorer {
 public:
  __device__ Scorer(const StepContext& c, const HeadTile& heads) : c_(c), heads_(heads) {
    const Scratch& scratch = *c.step.scratch;
    const int64_t first = (heads.b * c.config.layout.kv_heads + heads.kv_head) * scratch.capacity;
    places_ = scratch.places + first, sources_ = scratch.sources + first;
    scores_ = scratch.scores + heads.index * scratch.capacity;
    total_ = c.work.plans[heads.b].info.rescored;
  }

  // Calls body(candidate, its row, whether it was missing) on whole warps. An idle lane gets a candidate of -1.
  template <class Body>
  __device__ void for_stretches(int part, Body body) const {
    constexpr int kWarps = kParts * kScanWarps;
    const int stretch = min(kWarp, (total_ + kWarps - 1) / kWarps), lane = threadIdx.x % kWarp;
    for (int first = (part * kScanWarps + threadIdx.x / kWarp) * stretch; first < total_; first += kWarps * stretch) {
      const int i = min(first + lane, total_ - 1);
      body(lane < stretch && first + lane < total_ ? i : -1, places_[i], sources_[i] != Source::kHot);
    }
  }

  __device__ Scores& scores(int candidate) const { return scores_[candidate]; }

  // The scores of each lane's `row`, in base 2. A lane without one keeps those that it brings.
  template <Format F, int AtOnce>
  __device__ Scores score(const uint8_t* row, Scores brought) const {
    auto& [rows, products] = own_queue();
    const int lane = threadIdx.x % kWarp;
    const uint32_t busy = __ballot_sync(kAllLanes, row != nullptr);
    const int count = __popc(busy), turn = __popc(busy & ((1u << lane) - 1));
    if (row) rows[turn] = row;
    __syncwarp();
#pragma unroll 1
    for (int done = 0; done < count; done += AtOnce) {
      const uint8_t* some[AtOnce];
#pragma unroll
      for (int i = 0; i < AtOnce; ++i) some[i] = rows[min(done + i, count - 1)];
      float sums[AtOnce][kHeadTile] = {};
      add<F>(some, 0, c_.work.rotated, sums);
      if (c_.config.layout.transform) add<Format::FP16>(some, hot_row(c_.config.layout).mean, c_.work.queries, sums);
#pragma unroll
      for (int i = 0; i < AtOnce; ++i) {
        const float sum = warp_sum_each(sums[i]);
        if (lane % 8 == 0) products[done + i].of[lane / 8] = sum;
      }
    }
    __syncwarp();
    if (!row) return brought;
    Scores own = products[turn];
    for (float& each : own.of) each = finish(each);
    return own;
  }

 private:
  // A warp's rows to score, packed together, and their products.
  struct Queue {
    const uint8_t* rows[kWarp];
    Scores products[kWarp];
  };

  static __device__ Queue& own_queue() {
    __shared__ Queue queues[kScanWarps];
    return queues[threadIdx.x / kWarp];
  }

  template <Format F, int Rows>
  __device__ void add(const uint8_t* (&rows)[Rows], int offset, const float* queries,
                      float (&sums)[Rows][kHeadTile]) const {
    const int dim = c_.config.layout.dim();
#pragma unroll 1
    for (int channel = threadIdx.x % kWarp * 4; channel < dim; channel += kRound) {
      float4 keys[Rows];
#pragma unroll
      for (int i = 0; i < Rows; ++i) keys[i] = load_four<F>(rows[i] + offset, channel, dim);
#pragma unroll
      for (int g = 0; g < kHeadTile; ++g) {
        const int head = heads_.first + min(g, heads_.count - 1);
        const float4 q = __ldg(reinterpret_cast<const float4*>(queries + head * dim + channel));
#pragma unroll
        for (int i = 0; i < Rows; ++i) {
          const float4& k = keys[i];
          sums[i][g] = fmaf(q.w, k.w, fmaf(q.z, k.z, fmaf(q.y, k.y, fmaf(q.x, k.x, sums[i][g]))));
        }
      }
    }
  }

  __device__ float finish(float product) const {
    const float cap = c_.step.softcap;
    return __fmul_rn(cap != 0 ? tanhf(product / cap) * cap : product, kLog2e);
  }

  const StepContext& c_;
  const HeadTile heads_;
  const uint8_t* const* places_;
  const Source* sources_;
  Scores* scores_;
  int total_;
};

}  // namespace skv::cuda
