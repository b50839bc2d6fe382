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

// The sum of the products of a step's codes starts from this.
template <bool Offsets, bool Signed>
SKV_INLINE Ints first_dots(const ByteStep& x) {
  return Offsets || Signed ? Ints{} : (Ints)x.extras;
}

// Adds a step's product to a sum, given that of its codes.
template <bool Offsets>
SKV_INLINE Vec add_scaled(Vec sum, Ints dots, const ByteStep& row, const ByteStep& x) {
  sum = fma(to_float(dots) * row.scales, x.scales, sum);
  if constexpr (Offsets) sum = fma(row.extras, x.extras, sum);
  return sum;
}

// A lone token is bound by the weights' bytes, so they are read in order, and multiplied while the next are on their
// way.
template <class F>
__attribute__((noinline)) static void multiply_lone(const Matrix& matrix, const ByteStep* x, float* out) {
  constexpr int kAhead = 4096;
  const int64_t row_bytes = weight_bytes(F::kTraits, matrix.columns);
  const uint8_t *row = matrix.data, *end = row + matrix.rows * row_bytes;
  Vec sums[kLanes];
  clear(sums);
  for (int first = 0; first < matrix.rows; first += kLanes) {
    const int count = lesser(kLanes, matrix.rows - first);
    for (int r = 0; r < count; ++r, row += row_bytes) {
      Vec sum{};
      for_steps<F, Level::kFirst>(row, matrix.columns, end, matrix.grid, kAhead,
                                  [&](int64_t i, const ByteStep& step) SKV_READ {
                                    Ints dots = first_dots<kHasOffsets<F>, kIsSigned<F>>(x[i]);
                                    SKV_UNROLL for (int j = 0; j < kStepVecs; ++j) dots =
                                        byte_dot<kIsSigned<F>>(dots, step.codes[j], x[i].codes[j]);
                                    sum = add_scaled<kHasOffsets<F>>(sum, dots, step, x[i]);
                                  });
      sums[r] = sum;
    }
    store_first(out + first, count, sum_each(sums));
  }
}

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
      for_pairs([&](int i, int t, int) SKV_READ { dots[i] = first_dots<Offsets, Signed>(x[t * apart]); });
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
      for_pairs([&](int i, int t, int r)
                    SKV_READ { sums[i] = add_scaled<Offsets>(sums[i], dots[i], rows[r * kBandSteps], x[t * apart]); });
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
  if (tokens == 1) {
    return WeightFormats::visit(matrix.format, [&]<class F>(F) {
      if constexpr (F::kTraits.ggml) multiply_lone<F>(matrix, static_cast<const ByteStep*>(rounded), out);
    });
  }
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
