// A few tokens times ggml's blocks, as integers. A token is rounded to signed bytes, with a scale for every 32 columns.
//
// Every product is summed in the same order however many tokens there are, so a draft's logits equal a lone token's.
#pragma once

#include "base/prefetch.h"
#include "kernels/block_reader.h"

namespace skv::SKV_ISA {

// Rounds a group of a token's values to bytes, and returns their scale. That is NaN if any value is.
SKV_INLINE float round_group(const float* x, uint8_t* codes) {
  const float scale = largest(x, kGroup) / 127, inverse = scale > 1e-37f ? 1 / scale : 0;
  SKV_UNROLL for (int c = 0; c < kGroup; c += kLanes) {  // adding 1.5 * 2^23 rounds into a float's low bits
    store_u8(codes + c, (Words)(load(x + c) * inverse + 0x1.8p23f));
  }
  return scale;
}

// Returns the sum of each lane's four signed bytes.
SKV_INLINE Ints sum_bytes(Words codes) { return byte_dot<false>(Ints{}, Words{} + weights::kEachByte, codes); }

template <class Step>
static void round_steps(const float* x, int columns, Step* step) {
  for (int first = 0; first < columns; first += Step::kColumns, ++step) {
    float scales[Step::kColumns / kGroup] = {};
    int32_t fours[Step::kColumns / 4];
    clear(step->codes);
    for (int c = 0; c < Step::kColumns && first + c < columns; c += kGroup) {
      scales[c / kGroup] = round_group(x + first + c, reinterpret_cast<uint8_t*>(step->codes) + c);
    }
    for (int j = 0; j < Step::kCodeVecs; ++j) store(fours + j * kLanes, sum_bytes(step->codes[j]));
    for (unsigned i = 0; i < Step::kColumns / Step::kPer; ++i) {
      int32_t sum = 0;
      SKV_UNROLL for (int j = 0; j < Step::kPer / 4; ++j) sum += fours[i * Step::kPer / 4 + j];
      const float scale = scales[i * Step::kPer / kGroup];
      step->scales[i / kLanes][i % kLanes] = scale, step->extras[i / kLanes][i % kLanes] = scale * sum;
    }
  }
}

// Sums one row's product with one token.
template <class Step, bool Signed>
struct StepSum {
  Vec older{}, newer{}, extra{};  // two sums take turns, so that neither waits for its last addition

  SKV_READ void add(const Step& row, const Step& token) {
    for_constants<Step::kCodeVecs>([&]<int J>() SKV_READ {
      constexpr int kVec = J * 4 / Step::kPer;
      constexpr Words kPicks = lanes_of([](int lane) { return (J * kLanes + lane) * 4 / Step::kPer % kLanes; });
      const Vec scales = row.scales[kVec] * token.scales[kVec];
      const Vec dots = to_float(byte_dot<Signed>(Ints{}, row.codes[J], token.codes[J]));
      const Vec sum = fma(dots, Step::kPer == 4 ? scales : pick_lanes(scales, kPicks), older);
      older = newer, newer = sum;
    });
    if constexpr (!Signed || kSignedRaise) {
      SKV_UNROLL for (int j = 0; j < Step::kScaleVecs; ++j) extra = fma(row.extras[j], token.extras[j], extra);
    }
  }

  SKV_READ float total(float factor) const { return sum_lanes(fma(extra, splat(factor), older + newer)); }
};

template <class F>
constexpr bool kIsSigned = F::kTraits.zero == kSignedCodes;

// What the products of the weights' and the tokens' extras are multiplied by, to complete those of the codes.
template <class F>
constexpr float kExtraFactor = kHasOffsets<F> ? 1 : -(kIsSigned<F> ? kSignedRaise : F::kTraits.zero);

template <class F>
__attribute__((noinline)) static void multiply_one(const Matrix& matrix, const StepOf<F>* token, float* out) {
  constexpr int kBytes = weight_bytes(F::kTraits, StepOf<F>::kColumns), kAhead = 2048;
  const int64_t stride = weight_bytes(F::kTraits, matrix.columns);
  for (int r = 0; r < matrix.rows; ++r) {
    const uint8_t *block = matrix.data + r * stride, *last = block + stride - F::kTraits.bytes;
    StepSum<StepOf<F>, kIsSigned<F>> sum;
    for (const StepOf<F>* own = token; block <= last; block += kBytes, ++own) {
      SKV_UNROLL for (int line = 0; line < kBytes; line += kLine) prefetch<Level::kFirst>(block + kAhead + line);
      StepOf<F> step;
      decode_step<F>(block, last, matrix.grid, step);
      sum.add(step, *own);
    }
    out[r] = sum.total(kExtraFactor<F>);
  }
}

// Multiplies decoded rows by rounded tokens, all of `steps` steps. Meanwhile it prefetches `ahead_bytes` from `ahead`.
template <class Step, bool Signed>
__attribute__((noinline)) static void multiply_steps(const Step* rows, int count, const Step* x, int tokens, int steps,
                                                     float factor, float* out, int64_t stride, const uint8_t* ahead,
                                                     int64_t ahead_bytes) {
  const uint8_t* end = ahead + ahead_bytes;
  for (int t = 0; t < tokens; ++t, x += steps) {
    for (int r = 0; r < count; ++r) {
      StepSum<Step, Signed> sum;
      for (int i = 0; i < steps; ++i) {
        for (int c = 0; c < Step::kColumns && ahead < end; c += 2 * kLine, ahead += kLine) prefetch(ahead);
        sum.add(rows[r * steps + i], x[i]);
      }
      out[t * stride + r] = sum.total(factor);
    }
  }
}

// Calls body(the format's struct) if it is one of ggml's.
template <class Body>
SKV_INLINE void with_ggml_format(WeightFormat format, Body body) {
  WeightFormats::visit(format, [&]<class F>(F own) {
    if constexpr (F::kTraits.ggml) body(own);
  });
}

static void round_token(const Matrix& matrix, const float* x, int token, void* rounded) {
  with_ggml_format(matrix.format, [&]<class F>(F) {
    static_assert(sizeof(StepOf<F>) <= rounded_bytes(StepOf<F>::kColumns));
    const int steps = ceil_div(matrix.columns, StepOf<F>::kColumns);
    round_steps(x, matrix.columns, static_cast<StepOf<F>*>(rounded) + token * steps);
  });
}

static void multiply_bytes(const Matrix& matrix, const void* rounded, int tokens, float* out, int64_t stride,
                           void* scratch) {
  with_ggml_format(matrix.format, [&]<class F>(F) {
    using Step = StepOf<F>;
    const Step* x = static_cast<const Step*>(rounded);
    if (tokens == 1) return multiply_one<F>(matrix, x, out);
    const int steps = ceil_div(matrix.columns, Step::kColumns);
    const int64_t bytes = weight_bytes(F::kTraits, matrix.columns);
    Step* rows = static_cast<Step*>(scratch);
    for (int first = 0; first < matrix.rows; first += kDecodedRows) {
      const int count = lesser(kDecodedRows, matrix.rows - first);
      const uint8_t* blocks = matrix.data + first * bytes;
      for (int r = 0; r < count; ++r)
        decode_steps<F>(blocks + r * bytes, matrix.columns, matrix.grid, rows + r * steps);
      multiply_steps<Step, kIsSigned<F>>(rows, count, x, tokens, steps, kExtraFactor<F>, out + first, stride,
                                         blocks + count * bytes, count * bytes);
    }
  });
}

}  // namespace skv::SKV_ISA
