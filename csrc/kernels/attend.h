// Attention over a list of rows, straight from their stored format.
//
// Rows go through in chunks that stay in the first-level cache: score the keys, update the running softmax,
// add the values. Up to four query heads share each decoded vector. Both passes prefetch their half of the
// next chunk's rows as they go, so that memory is never idle and gathered rows cost no more than dense ones.
#pragma once

#include "kernels/codec.h"

namespace skv::SKV_ISA {

constexpr int kChunk = kLookAhead;
constexpr int kHeadTile = 4;
constexpr int kLine = 64;

template <int N>
struct Count {
  static constexpr int value = N;
};

// Calls body(first head, Count<heads in the tile>) for each tile of query heads.
template <class Body>
SKV_INLINE void for_head_tiles(int heads, Body body) {
  for (int g = 0; g < heads; g += kHeadTile) {
    switch (heads - g) {
      case 1: body(g, Count<1>{}); break;
      case 2: body(g, Count<2>{}); break;
      case 3: body(g, Count<3>{}); break;
      default: body(g, Count<4>{});
    }
  }
}

SKV_INLINE void prefetch(const uint8_t* address) { __builtin_prefetch(address, 0, 2); }

SKV_INLINE void prefetch(const uint8_t* begin, int bytes) {
  for (int i = 0; i < bytes; i += kLine) prefetch(begin + i);
  prefetch(begin + bytes - 1);
}

template <Format F, bool Half, int Heads, int Rows>
SKV_INLINE void dot_group(const uint8_t* const* rows, int offset, const float* q, int dim, Vec* sums) {
  SKV_UNROLL for (int j = 0; j < (Half ? kHalfVecs : kGroupVecs); ++j) {
    Vec keys[Rows];
    SKV_UNROLL for (int r = 0; r < Rows; ++r) keys[r] = load_values<F, Half>(rows[r] + offset, j);
    SKV_UNROLL for (int g = 0; g < Heads; ++g) {
      const Vec query = load(q + g * dim + j * kLanes);
      SKV_UNROLL for (int r = 0; r < Rows; ++r) sums[g * Rows + r] = fma(query, keys[r], sums[g * Rows + r]);
    }
  }
}

// scores[g * kChunk + i] = q[g] . rows[i]. It may fill the chunk past `count`.
template <Format F, int Heads>
static void dot_chunk(const uint8_t* const* rows, int count, const float* q, int dim, bool fetch, float* scores) {
  // As many rows as let one transposing sum finish every head's products.
  constexpr int kFit = kLanes / (Heads == 3 ? 4 : Heads), kRows = kFit < 4 ? kFit : 4;
  for (int i = 0; i < count; i += kRows) {
    if (fetch) {
      SKV_UNROLL for (int r = 0; r < kRows; ++r) prefetch(rows[i + r + kChunk], row_bytes(F, dim));
    }
    Vec sums[kLanes];
    clear(sums);
    int c = 0, offset = 0;
    for (; c + kGroup <= dim; c += kGroup, offset += row_bytes(F, kGroup)) {
      dot_group<F, false, Heads, kRows>(rows + i, offset, q + c, dim, sums);
    }
    if (c < dim) dot_group<F, true, Heads, kRows>(rows + i, offset, q + c, dim, sums);
    const Vec totals = sum_each(sums);
    SKV_UNROLL for (int g = 0; g < Heads; ++g) {
      __builtin_memcpy(scores + g * kChunk + i, reinterpret_cast<const float*>(&totals) + g * kRows, 4 * kRows);
    }
  }
}

// Finished scores of one chunk for one tile of heads, from `first_head` on.
template <int Heads>
SKV_INLINE void score_chunk(const RowList& list, const Queries& queries, int first_head, int first, int count,
                            float* scores) {
  with_format(list.k_format, [&](auto tag) {
    dot_chunk<tag.value, Heads>(list.rows + first, count, queries.q + first_head * list.dim, list.dim, first_head == 0,
                                scores);
  });
  if (!list.bias && queries.softcap == 0) return;
  for (int g = 0; g < Heads; ++g) {
    for (int i = 0; i < count; i += kLanes) {
      Vec x = load(scores + g * kChunk + i);
      if (list.bias) x += load_first(list.bias + (first_head + g) * list.stride + first + i, count - i, 0);
      if (queries.softcap != 0) x = tanh(x / queries.softcap) * queries.softcap;
      store(scores + g * kChunk + i, x);
    }
  }
}

static void score(const RowList& list, const Queries& queries, float* out, int64_t stride) {
  alignas(64) float scores[kHeadTile * kChunk] = {};
  for (int i = 0; i < lesser(kChunk, list.count); ++i) prefetch(list.rows[i], row_bytes(list.k_format, list.dim));
  for (int first = 0; first < list.count; first += kChunk) {
    const int count = lesser(kChunk, list.count - first);
    for_head_tiles(queries.heads, [&](int head, auto tile) {
      score_chunk<tile.value>(list, queries, head, first, count, scores);
      for (int g = 0; g < tile.value; ++g) {
        for (int i = 0; i < count; i += kLanes) {
          store_first(out + (head + g) * stride + first + i, count - i, load(scores + g * kChunk + i));
        }
      }
    });
  }
}

// Turns one head's scores into weights relative to its running peak, rescaling the state if the peak rose.
SKV_INLINE void soften(float* scores, int count, int dim, float& peak, float& total, float* weighted) {
  for (int i = count; i < kChunk; ++i) scores[i] = -kInfinity;
  Vec top = load(scores);
  SKV_UNROLL for (int i = kLanes; i < kChunk; i += kLanes) top = max(top, load(scores + i));
  if (const float highest = max_lane(top); highest > peak) {
    const Vec shrink = exp(splat(peak - highest));
    for (int c = 0; c < dim; c += kLanes) store(weighted + c, load(weighted + c) * shrink);
    total *= shrink[0];
    peak = highest;
  }
  Vec sum{};
  SKV_UNROLL for (int i = 0; i < kChunk; i += kLanes) {
    const Vec weight = exp(load(scores + i) - peak);
    store(scores + i, weight);
    sum += weight;
  }
  total += sum_lanes(sum);
}

// Adds `Vecs` vectors of one group, from vector `First` on, over all rows of the chunk.
template <Format F, bool Half, int Heads, int First, int Vecs>
SKV_INLINE void add_columns(const uint8_t* const* rows, int count, int offset, int fetch, const float* weights, int dim,
                            float* out) {
  Vec sums[Heads * Vecs];
  clear(sums);
#pragma GCC unroll 2
  for (int i = 0; i < count; ++i) {
    prefetch(rows[i + kChunk] + fetch);
    Vec values[Vecs];
    SKV_UNROLL for (int j = 0; j < Vecs; ++j) values[j] = load_codes<F, Half>(rows[i] + offset, First + j);
    SKV_UNROLL for (int g = 0; g < Heads; ++g) {
      const Vec weight = splat(weights[g * kChunk + i]);
      SKV_UNROLL for (int j = 0; j < Vecs; ++j) sums[g * Vecs + j] = fma(weight, values[j], sums[g * Vecs + j]);
    }
  }
  SKV_UNROLL for (int g = 0; g < Heads; ++g) {
    SKV_UNROLL for (int j = 0; j < Vecs; ++j) {
      float* to = out + g * dim + (First + j) * kLanes;
      store(to, load(to) + sums[g * Vecs + j]);
    }
  }
}

template <Format F, bool Half, int Heads>
SKV_INLINE void add_group(const uint8_t* const* rows, int count, int offset, const float* weights, int dim,
                          float* out) {
  alignas(64) float scaled[Heads * kChunk];
  if constexpr (is_quantized(F)) {  // scaling a chunk's weights is cheaper than scaling its values
    uint16_t scales[kChunk];
    SKV_UNROLL for (int i = 0; i < kChunk; ++i) scales[i] = load<uint16_t>(rows[i] + offset);
    SKV_UNROLL for (int i = 0; i < kChunk; i += kLanes) {
      SKV_UNROLL for (int g = 0; g < Heads; ++g) {
        store(scaled + g * kChunk + i, load(weights + g * kChunk + i) * load_f16(scales + i));
      }
    }
    weights = scaled;
  }
  const int last = offset + row_bytes(F, Half ? kGroup / 2 : kGroup) - 1;
  if constexpr (Half) {
    add_columns<F, true, Heads, 0, kHalfVecs>(rows, count, offset, last, weights, dim, out);
  } else if constexpr (kLanes == 16) {
    add_columns<F, false, Heads, 0, kGroupVecs>(rows, count, offset, last, weights, dim, out);
  } else {  // too few registers for a whole group
    add_columns<F, false, Heads, 0, kHalfVecs>(rows, count, offset, offset, weights, dim, out);
    add_columns<F, false, Heads, kHalfVecs, kHalfVecs>(rows, count, offset, last, weights, dim, out);
  }
}

// out[g] += sum over i of weights[g * kChunk + i] * the values of rows[i].
template <Format F, int Heads>
static void add_chunk(const uint8_t* const* rows, int count, int offset, const float* weights, int dim, float* out) {
  int c = 0;
  for (; c + kGroup <= dim; c += kGroup, offset += row_bytes(F, kGroup)) {
    add_group<F, false, Heads>(rows, count, offset, weights, dim, out + c);
  }
  if (c < dim) add_group<F, true, Heads>(rows, count, offset, weights, dim, out + c);
}

static void attend(const RowList& list, const Queries& queries, const State& state) {
  alignas(64) float scores[kHeadTile * kChunk] = {};
  const int skipped = list.scores ? list.v_offset : 0, end = list.v_offset + row_bytes(list.v_format, list.dim);
  for (int i = 0; i < lesser(kChunk, list.count); ++i) prefetch(list.rows[i] + skipped, end - skipped);
  for (int first = 0; first < list.count; first += kChunk) {
    const int count = lesser(kChunk, list.count - first);
    for_head_tiles(queries.heads, [&](int head, auto tile) {
      constexpr int kHeads = tile.value;
      if (list.scores) {
        for (int i = 0; i < count; ++i) prefetch(list.rows[first + i + kChunk] + list.v_offset);
        for (int g = 0; g < kHeads; ++g) {
          __builtin_memcpy(scores + g * kChunk, list.scores + (head + g) * list.stride + first, 4 * count);
        }
      } else {
        score_chunk<kHeads>(list, queries, head, first, count, scores);
      }
      float* weighted = state.weighted + head * list.dim;
      for (int g = 0; g < kHeads; ++g) {
        soften(scores + g * kChunk, count, list.dim, state.peak[head + g], state.total[head + g],
               weighted + g * list.dim);
      }
      with_format(list.v_format, [&](auto tag) {
        add_chunk<tag.value, kHeads>(list.rows + first, count, list.v_offset, scores, list.dim, weighted);
      });
    });
  }
}

}  // namespace skv::SKV_ISA
