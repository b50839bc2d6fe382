// Attention over a list of rows, straight from their stored format.
//
// Rows go through in chunks that stay in the first-level cache: score the keys, update the running softmax, add
// the values. `Products` does the first and the last, for one pass's query heads.
#pragma once

#include "kernels/chunk.h"

namespace skv::SKV_ISA {

// Adds the bias and applies the cap.
SKV_INLINE void finish_scores(const RowList& list, float softcap, int head, int first, int count, float* scores) {
  for (int i = 0; (list.bias || softcap != 0) && i < count; i += kLanes) {
    Vec x = load(scores + i);
    if (list.bias) x += load_first(list.bias + head * list.stride + first + i, count - i, 0);
    if (softcap != 0) x = tanh(x / softcap) * softcap;
    store(scores + i, x);
  }
}

// Turns one head's scores into weights relative to its running peak, rescaling the state if the peak rose.
SKV_INLINE void scores_to_weights(float* scores, int count, int dim, float& peak, Vec& total, float* weighted) {
  for (int i = count; i < kChunk; ++i) scores[i] = -kInfinity;
  Vec top = load(scores);
  SKV_UNROLL for (int i = kLanes; i < kChunk; i += kLanes) top = max(top, load(scores + i));
  if (at_least(top, splat(peak))) {
    const float highest = max_lane(top);
    const Vec shrink = exp(splat(peak - highest));
    for (int c = 0; c < dim; c += kLanes) store(weighted + c, load(weighted + c) * shrink);
    total *= shrink;
    peak = highest;
  }
  SKV_UNROLL for (int i = 0; i < kChunk; i += kLanes) {
    const Vec weight = exp(load(scores + i) - peak);
    store(scores + i, weight);
    total += weight;
  }
}

template <class Products>
static void score(const RowList& list, const Queries& queries, float* out, int64_t stride) {
  alignas(64) float scores[kPassHeads][kChunk] = {};
  for (int head = 0; head < queries.heads; head += kPassHeads) {
    const int heads = lesser(kPassHeads, queries.heads - head);
    RowPrefetcher ahead(list, 0, row_bytes(list.k_format, list.dim), 1);
    ahead.start_chunk(list.rows);
    const Products products(list, queries.q + head * list.dim, heads);
    for (int first = 0; first < list.count; first += kChunk) {
      const int count = lesser(kChunk, list.count - first);
      ahead.start_chunk(list.rows + first);
      products.dot(list.rows + first, count, scores, ahead);
      for (int g = 0; g < heads; ++g) {
        finish_scores(list, queries.softcap, head + g, first, count, scores[g]);
        for (int i = 0; i < count; i += kLanes) {
          store_first(out + (head + g) * stride + first + i, count - i, load(scores[g] + i));
        }
      }
    }
  }
}

template <class Products>
static void attend(const RowList& list, const Queries& queries, const SoftmaxState& state) {
  alignas(64) float scores[kPassHeads][kChunk] = {};
  for (int head = 0; head < queries.heads; head += kPassHeads) {
    const int heads = lesser(kPassHeads, queries.heads - head),
              end = list.v_offset + row_bytes(list.v_format, list.dim);
    RowPrefetcher ahead(list, list.scores ? list.v_offset : 0, end, list.scores ? 1 : 2);
    ahead.start_chunk(list.rows);
    const Products products(list, queries.q + head * list.dim, heads);
    float* weighted = state.weighted + head * list.dim;
    Vec totals[kPassHeads];
    for (int g = 0; g < heads; ++g) totals[g] = Vec{state.total[head + g]};
    for (int first = 0; first < list.count; first += kChunk) {
      const int count = lesser(kChunk, list.count - first);
      ahead.start_chunk(list.rows + first);
      if (!list.scores) products.dot(list.rows + first, count, scores, ahead);
      for (int g = 0; g < heads; ++g) {
        if (list.scores) {
          const float* given = list.scores + (head + g) * list.stride + first;
          for (int i = 0; i < count; i += kLanes) store(scores[g] + i, load_first(given + i, count - i, 0));
        } else {
          finish_scores(list, queries.softcap, head + g, first, count, scores[g]);
        }
        scores_to_weights(scores[g], count, list.dim, state.peak[head + g], totals[g], weighted + g * list.dim);
      }
      products.add(list.rows + first, count, scores, weighted, ahead);
    }
    for (int g = 0; g < heads; ++g) state.total[head + g] = sum_lanes(totals[g]);
  }
}

}  // namespace skv::SKV_ISA
