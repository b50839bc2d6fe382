// Attention of many queries over plain float32 rows.
#pragma once

#include <cstdint>

#include "runtime/team.h"

namespace skv {

// [tokens][heads][dim], with contiguous channels.
struct FloatRows {
  const float* data;
  int64_t token_stride, head_stride;
  int tokens, heads;

  const float* row(int64_t token, int head) const { return data + token * token_stride + head * head_stride; }
};

// A chance that is a certainty.
constexpr int kCertain = 4096;

// A sample of the keys for each tile of one head's queries. A tile adds up its keys' chances in order, from kCertain /
// 2, and takes the key at which the sum reaches each multiple of kCertain. That key stands for kCertain / chance keys.
struct KeySample {
  const int16_t* chances;  // [query heads][tiles][keys], contiguous; null to take every key
  const float* gains;      // by which each query head's chances are multiplied, up to kCertain
  int32_t* counts;         // [query heads][tiles]: receives the number of keys that were taken
  int tile_tokens;
};

// Query i sees the keys up to `offset` + i, and of those only the last `sliding` if that is not 0.
struct PrefillArguments {
  FloatRows q, k, v;
  int dim, offset, sliding;
  float scale, softcap;
  float *out, *lse;  // contiguous. A query that sees nothing gets zeros, and minus infinity.
  KeySample sample;  // with one, every query must see every key
};

void attend_prefill(Team& team, const PrefillArguments& args);

}  // namespace skv
