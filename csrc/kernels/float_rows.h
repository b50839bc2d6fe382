// The two products of attention over a chunk of FP16, BF16 or FP32 rows. Up to four heads share each vector.
#pragma once

#include "kernels/chunk.h"

namespace skv::SKV_ISA {

// scores[g][i] = q[g] . rows[i]. It may fill the chunk past `count`.
template <Format F, int Heads>
__attribute__((noinline)) static void dot_floats(const uint8_t* const* rows, int count, const float* q, int64_t dim,
                                                 ChunkScores scores, RowPrefetcher& ahead, int tiles) {
  // As many rows as let one transposing sum finish every head's products.
  constexpr int kFit = kLanes / (Heads == 3 ? 4 : Heads), kRows = kFit < 4 ? kFit : 4;
  ahead.start_phase(tiles * kChunk / kRows);
  for (int i = 0; i < count; i += kRows) {
    ahead.step();
    Vec sums[kLanes];
    clear(sums);
    for (int64_t c = 0; c < dim; c += kGroup / 2) {
      SKV_UNROLL for (int j = 0; j < kHalfVecs; ++j) {
        Vec keys[kRows];
        SKV_UNROLL for (int r = 0; r < kRows; ++r) keys[r] =
            load_codes<F, false>(rows[i + r] + c * (value_bits(F) / 8), j);
        SKV_UNROLL for (int g = 0; g < Heads; ++g) {
          const Vec query = load(q + g * dim + c + j * kLanes);
          SKV_UNROLL for (int r = 0; r < kRows; ++r) sums[g * kRows + r] = fma(query, keys[r], sums[g * kRows + r]);
        }
      }
    }
    const Vec totals = sum_each(sums);
    SKV_UNROLL for (int g = 0; g < Heads; ++g) {
      __builtin_memcpy(scores[g] + i, reinterpret_cast<const float*>(&totals) + g * kRows, 4 * kRows);
    }
  }
}

// Adds `Vecs` vectors of channels over the chunk's rows, which it takes eight at a time.
template <Format F, int Heads, int Vecs>
SKV_INLINE void add_float_columns(const uint8_t* const* rows, int count, int64_t offset, ChunkScores weights,
                                  int64_t dim, float* out, RowPrefetcher& ahead) {
  Vec sums[Heads * Vecs];
  clear(sums);
  for (int64_t first = 0; first < count; first += 8) {
    ahead.step();
    const uint8_t* const* some = opaque(rows + first);
    const float* each = opaque(weights[0] + first);
    SKV_UNROLL for (int r = 0; r < 8; ++r) {
      Vec values[Vecs];
      SKV_UNROLL for (int j = 0; j < Vecs; ++j) values[j] = load_codes<F, false>(some[r] + offset, j);
      SKV_UNROLL for (int g = 0; g < Heads; ++g) {
        const Vec weight = splat(each[g * kChunk + r]);
        SKV_UNROLL for (int j = 0; j < Vecs; ++j) sums[g * Vecs + j] = fma(weight, values[j], sums[g * Vecs + j]);
      }
    }
  }
  out = opaque(out), dim = opaque(dim);
  SKV_UNROLL for (int g = 0; g < Heads; ++g) {
    SKV_UNROLL for (int j = 0; j < Vecs; ++j) {
      float* to = out + g * dim + j * kLanes;
      store(to, load(to) + sums[g * Vecs + j]);
    }
  }
}

// out[g] += sum over i of weights[g][i] * the values of rows[i]. Weights past `count` are zero.
template <Format F, int Heads>
__attribute__((noinline)) static void add_floats(const uint8_t* const* rows, int count, int offset, ChunkScores weights,
                                                 int dim, float* out, RowPrefetcher& ahead, int tiles) {
  constexpr int kBytes = value_bits(F) / 8;
  ahead.start_phase(tiles * kChunk / 8 * static_cast<int>(ceil_div(dim, 2 * kLanes)));
  int c = 0;
  for (; c + 2 * kLanes <= dim; c += 2 * kLanes) {
    add_float_columns<F, Heads, 2>(rows, count, offset + c * kBytes, weights, dim, out + c, ahead);
  }
  if constexpr (kHalfVecs == 1) {
    if (c < dim) add_float_columns<F, Heads, 1>(rows, count, offset + c * kBytes, weights, dim, out + c, ahead);
  }
}

}  // namespace skv::SKV_ISA
