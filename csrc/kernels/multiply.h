// A few tokens times a matrix of weights, straight from its stored format, in float32.
//
// Every product is summed in the same order however many tokens there are, so a draft's logits equal a lone token's.
#pragma once

#include "base/prefetch.h"
#include "kernels/weight_reader.h"

namespace skv::SKV_ISA {

// Tokens and rows of a tile, whose sums fill the registers. AVX2 has 16, and the others 32.
constexpr int kTileTokens = kLanes == 16 ? 6 : 4;
constexpr int tile_rows(int tokens) { return kLanes == 8 && tokens > 2 ? 3 : 4; }

// With `ahead`, it prefetches the next tile of rows in step with its own. A row is too short for the hardware to
// notice.
template <class F, int Tokens>
__attribute__((noinline)) static void multiply_tile(const Matrix& matrix, int first, const float* x, float* out,
                                                    int64_t out_stride, bool ahead) {
  constexpr int kRows = tile_rows(Tokens), kBlock = F::kTraits.block, kBytes = F::kTraits.bytes;
  const int64_t columns = matrix.columns, stride = columns / kBlock * kBytes;
  const uint8_t *rows[kRows], *next = matrix.data + (first + (ahead ? kRows : 0)) * stride;
  SKV_UNROLL for (int r = 0; r < kRows; ++r) rows[r] = matrix.data + lesser(first + r, matrix.rows - 1) * stride;
  Vec sums[kRows * Tokens];
  clear(sums);
  for (int64_t at = 0; at < stride; at += kBytes, x += kBlock, next += kRows * kBytes) {
    SKV_UNROLL for (int line = 0; line < kRows * kBytes; line += kLine) prefetch<Level::kFirst>(next + line);
    SKV_UNROLL for (int j = 0; j < kBlock / kLanes; ++j) {
      Vec weights[kRows];
      SKV_UNROLL for (int r = 0; r < kRows; ++r) weights[r] = load_weights<F>(rows[r] + at, j);
      SKV_UNROLL for (int t = 0; t < Tokens; ++t) {
        const Vec own = (Vec)pinned((Ints)load(x + t * columns + j * kLanes));
        SKV_UNROLL for (int r = 0; r < kRows; ++r) sums[t * kRows + r] = fma(weights[r], own, sums[t * kRows + r]);
      }
    }
  }
  SKV_UNROLL for (int i = 0; i < kRows * Tokens; ++i) {
    if (first + i % kRows < matrix.rows) out[i / kRows * out_stride + first + i % kRows] = sum_lanes(sums[i]);
  }
}

template <class F, int Tokens>
static void multiply_tokens(const Matrix& matrix, const float* x, int tokens, float* out, int64_t stride, bool ahead) {
  if constexpr (Tokens > 1) {
    if (tokens < Tokens) return multiply_tokens<F, Tokens - 1>(matrix, x, tokens, out, stride, ahead);
  }
  for (int first = 0; first < matrix.rows; first += tile_rows(Tokens)) {
    multiply_tile<F, Tokens>(matrix, first, x, out, stride, ahead);
  }
}

static void multiply(const Matrix& matrix, const float* x, int tokens, float* out, int64_t stride) {
  WeightFormats::visit(matrix.format, [&]<class F>(F) {
    if constexpr (!F::kTraits.ggml) {
      for (int64_t t = 0; t < tokens; t += kTileTokens) {
        multiply_tokens<F, kTileTokens>(matrix, x + t * matrix.columns, tokens - t, out + t * stride, stride, t == 0);
      }
    }
  });
}

}  // namespace skv::SKV_ISA
