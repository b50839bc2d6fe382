// What the kernels of one extend step share, beyond a decode step's.
#pragma once

#include "base/extend_params.h"
#include "cuda/step.cuh"

namespace skv::cuda {

// Partial results per query, after those of the chosen rows: the sample's halves, then the rows on the device.
constexpr int kOtherParts = 3;

// An extend step's sizes and arrays. Its StepContext has the query heads of kPassTokens tokens.
struct ExtendContext {
  int size, tokens;
  const int32_t* real;
  int group;             // of one token
  int parts;             // thread blocks that share one query's chosen rows
  StepPlan* pass_plans;  // [size / kPassTokens]
  float* queries;        // [size / kPassTokens][kv_heads][kPassTokens][group][dim], scaled and padded
  float* partials;       // [kv_heads][size][group][parts + kOtherParts][dim + 2]: values, peak in base 2, total

  // Both take a query's `index` among those of its KV head, which is token * group + its place in the group.
  __device__ float* query(const Layout& layout, int kv_head, int index) const {
    const int each = kPassTokens * group;
    return queries + (int64_t{index / each * layout.kv_heads + kv_head} * each + index % each) * layout.dim();
  }
  __device__ float* partial(const Layout& layout, int kv_head, int index, int part) const {
    return partials + ((int64_t{kv_head} * size * group + index) * (parts + kOtherParts) + part) * (layout.dim() + 2);
  }
};

void attend_fetched(cudaStream_t stream, const StepContext& context, const ExtendContext& extend);

}  // namespace skv::cuda
