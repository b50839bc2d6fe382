// Tokens times ggml's blocks, as integers.
//
// Every product is summed in the same order however many tokens there are, so a draft's logits equal a lone token's.
#pragma once

#include "kernels/byte_steps.h"

namespace skv::SKV_ISA {

// A band of kLanes rows is decoded this many steps at a time, which stay in the first-level cache for all the tokens.
constexpr int kBandSteps = 24 * 1024 / (kLanes * sizeof(ByteStep));
// A tile's integer and float sums fill the registers: 32 with AVX-512 and NEON, and otherwise 16.
#if SKV_LANES == 16 || defined(__aarch64__)
constexpr int kByteTileRows = 4, kByteTileTokens = 3;
#else
constexpr int kByteTileRows = 2, kByteTileTokens = 2;
#endif

// Some steps of a band's decoded rows and of the tokens, and the sums of their products.
struct BandPart {
  const ByteStep* rows;  // [kLanes][kBandSteps]
  const ByteStep* x;     // [tokens][x_stride]
  int64_t x_stride;
  int steps;
  bool is_first;  // the sums are not yet set
  Vec* sums;      // [tokens][kLanes], each of which still has to be summed over its lanes
};

// Adds the products of all the rows with Tokens tokens.
template <bool Offsets, bool Signed, int Tokens>
__attribute__((noinline)) static void add_tiles(const BandPart& part, int token) {
  constexpr int kRows = kByteTileRows;
  const auto for_pairs = [](auto body) SKV_READ {
    SKV_UNROLL for (int t = 0; t < Tokens; ++t) {
      SKV_UNROLL for (int r = 0; r < kRows; ++r) body(t * kRows + r, t, r);
    }
  };
  const int64_t apart = part.x_stride;
  for (int first = 0; first < kLanes; first += kRows) {
    Vec sums[Tokens * kRows], *kept = part.sums + token * kLanes + first;
    clear(sums);
    if (!part.is_first) for_pairs([&](int i, int t, int r) SKV_READ { sums[i] = kept[t * kLanes + r]; });
    const ByteStep *rows = part.rows + first * kBandSteps, *x = part.x + token * apart;
    for (const ByteStep* end = x + part.steps; x < end; ++x, ++rows) {
      Ints dots[Tokens * kRows];
      for_pairs([&](int i, int t, int) SKV_READ { dots[i] = Offsets || Signed ? Ints{} : (Ints)x[t * apart].extras; });
      SKV_UNROLL for (int j = 0; j < kStepVecs; ++j) {
        Words codes[kRows];
        SKV_UNROLL for (int r = 0; r < kRows; ++r) codes[r] = (Words)pinned((Ints)rows[r * kBandSteps].codes[j]);
        SKV_UNROLL for (int t = 0; t < Tokens; ++t) {
          const Words own = (Words)pinned((Ints)x[t * apart].codes[j]);
          SKV_UNROLL for (int r = 0; r < kRows; ++r) {
            dots[t * kRows + r] = pinned(byte_dot<Signed>(dots[t * kRows + r], codes[r], own));
          }
        }
      }
      for_pairs([&](int i, int t, int r) SKV_READ {
        sums[i] = fma(to_float(dots[i]) * rows[r * kBandSteps].scales, x[t * apart].scales, sums[i]);
        if constexpr (Offsets) sums[i] = fma(rows[r * kBandSteps].extras, x[t * apart].extras, sums[i]);
      });
    }
    for_pairs([&](int i, int t, int r) SKV_READ { kept[t * kLanes + r] = sums[i]; });
  }
}

template <bool Offsets, bool Signed, int Tokens = kByteTileTokens>
static void add_part(const BandPart& part, int token, int end) {
  for (; token + Tokens <= end; token += Tokens) add_tiles<Offsets, Signed, Tokens>(part, token);
  if constexpr (Tokens > 1) add_part<Offsets, Signed, Tokens - 1>(part, token, end);
}

static void multiply_bytes(const Matrix& matrix, const void* rounded, int tokens, float* out, int64_t stride) {
  constexpr int kColumns = kBandSteps * kStepColumns;
  const StepDecoder decoder = decoder_of(matrix.format);
  const auto add = decoder.has_offsets ? add_part<true, false>
                   : decoder.is_signed ? add_part<false, !kSignedRaise>
                                       : add_part<false, false>;
  const WeightTraits& traits = traits_of(matrix.format);
  const int64_t row_bytes = weight_bytes(traits, matrix.columns);
  const int64_t x_stride = rounded_bytes(matrix.columns) / sizeof(ByteStep);
  ByteStep rows[kLanes * kBandSteps];
  Vec sums[kMaxRounded * kLanes];
  for (int first = 0; first < matrix.rows; first += kLanes) {
    const Matrix band{matrix.data + first * row_bytes, lesser(kLanes, matrix.rows - first), matrix.columns,
                      matrix.format, matrix.grid};
    if (band.rows < kLanes) __builtin_memset(rows, 0, sizeof rows);
    for (int column = 0; column < matrix.columns; column += kColumns) {
      const int columns = lesser(kColumns, matrix.columns - column);
      const bool is_last = column + columns == matrix.columns;
      // The next part is prefetched. Past the last band, it would be another thread's.
      const int64_t to_next_band = first + kLanes < matrix.rows ? kLanes * row_bytes - weight_bytes(traits, column) : 0;
      decoder.decode(band, column, columns, rows, kBandSteps, is_last ? to_next_band : weight_bytes(traits, columns));
      const ByteStep* x = static_cast<const ByteStep*>(rounded) + column / kStepColumns;
      const BandPart part{rows, x, x_stride, static_cast<int>(ceil_div(columns, kStepColumns)), column == 0, sums};
      for (int token = 0; token < tokens; token += kByteTileTokens) {
        const int end = lesser(tokens, token + kByteTileTokens);
        add(part, token, end);
        for (int t = token; is_last && t < end; ++t) {
          store_first(out + t * stride + first, band.rows, sum_each(sums + t * kLanes));
        }
      }
    }
  }
}

}  // namespace skv::SKV_ISA
