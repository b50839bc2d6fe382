// Sampled prefill's estimate: the chance of each key in each tile of queries. python/sparse_kv/ops/sampled.py has why.
#pragma once

#include "model/prefill.h"

namespace skv {

// The keys whose misses are summed apart from the others', so that no sum depends on the number of threads.
constexpr int kMissKeys = 512;

// A term is exp(query . key + offset), and a chance is the norm of a tile's terms, up to kCertain. The first half of
// those belong to means, and the second to outliers. A key's miss is the sum of the outliers' squares, up to
// `heaviest`, times the share of certainty that the means leave.
struct EstimateArguments {
  const float* queries;  // [query heads][tiles][terms][dim], and kPanelRows more rows that may be read
  const float* offsets;  // [query heads][tiles][terms]
  int heads, tiles, terms, dim;
  FloatRows k;
  float heaviest;
  int16_t* chances;  // [query heads][tiles][keys]
  float* misses;     // [query heads][tiles][keys / kMissKeys, rounded up]
};

void estimate_chances(Team& team, const EstimateArguments& args);

}  // namespace skv
