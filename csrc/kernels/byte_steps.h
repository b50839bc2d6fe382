// The form in which ggml's blocks and tokens are multiplied, and the conversions to and from it.
#pragma once

#include "base/prefetch.h"
#include "kernels/block_reader.h"

namespace skv::SKV_ISA {

constexpr int kLaneColumns = 16, kStepColumns = kLaneColumns * kLanes, kStepVecs = kLaneColumns / 4;

// Some columns of a row of weights, or of a token. A lane has the codes of 16 consecutive columns, four in each vector,
// and their scale. So a product sums 16 bytes as integers before it needs a float.
struct ByteStep {
  Words codes[kStepVecs];
  Vec scales;
  // For weights, any offsets. For a token, what completes the products of the codes: the sums of its values if the
  // weights have offsets, and otherwise the sums of its codes times minus the weights' zero, as integers.
  Vec extras;
};
static_assert(kRoundedColumns % kStepColumns == 0 &&
              sizeof(ByteStep) * kRoundedColumns == kRoundedBytes * kStepColumns);

// A lane's first column in a vector of consecutive codes, and in a step, where transpose_quads has left it.
static constexpr int in_vector(int lane) { return 4 * lane; }
static constexpr int in_step(int lane) { return lane % 4 * 4 * kLanes + lane / 4 * kLaneColumns; }

template <class F>
constexpr bool kHasOffsets = HasOffsets<F, BlockReader<F, 0, in_step>>;

// What decoding adds to each of F's codes, and the code that then stands for 0.
template <class F>
constexpr int kRaise = F::kTraits.zero == kSignedCodes ? kSignedRaise : 0;
template <class F>
constexpr int kZero = F::kTraits.zero % kSignedCodes + kRaise<F>;
template <class F>
constexpr bool kIsSigned = F::kTraits.zero == kSignedCodes && !kRaise<F>;

// Decodes `columns` of a row from `blocks` on, and calls body(index, step) for each step. Meanwhile it prefetches the
// bytes that lie `ahead` of those. A step that passes the end of its row goes on into the next, or from `end` into
// zeros.
template <class F, Level L, class Body>
SKV_INLINE void for_steps(const uint8_t* blocks, int columns, const uint8_t* end, const uint32_t* grid, int64_t ahead,
                          Body body) {
  constexpr int kColumns = F::kTraits.block > kStepColumns ? F::kTraits.block : kStepColumns;
  constexpr int kBytes = weight_bytes(F::kTraits, kColumns), kSteps = kColumns / kStepColumns;
  uint8_t padded[kBytes];
  for (int64_t index = 0; index * kStepColumns < columns; index += kSteps, blocks += kBytes) {
    if (F::kTraits.block < kColumns && __builtin_expect(end - blocks < kBytes, 0)) {
      __builtin_memset(padded, 0, kBytes);
      blocks = static_cast<uint8_t*>(__builtin_memcpy(padded, blocks, end - blocks));
    }
    SKV_UNROLL for (int line = 0; line < kBytes; line += kLine) prefetch<L>(blocks + ahead + line);
    for_constants<kSteps>([&]<int S>() SKV_READ {
      Words codes[kStepVecs];
      for_constants<kStepVecs>([&]<int J>() SKV_READ {
        codes[J] = F::codes(BlockReader<F, S * kStepColumns + J * 4 * kLanes, in_vector>{blocks, grid});
        codes[J] ^= kRaise<F> * weights::kEachByte;
      });
      const BlockReader<F, S * kStepColumns, in_step> groups{blocks, grid};
      ByteStep step;
      transpose_quads(codes, step.codes);
      step.scales = F::scale(groups);
      if constexpr (kHasOffsets<F>) step.extras = F::offset(groups);
      body(index + S, step);
    });
  }
}

// Decodes a stretch of columns in each of a matrix's rows, to steps that are `stride` apart.
template <class F>
static void decode_steps(const Matrix& matrix, int first, int columns, ByteStep* out, int stride, int64_t ahead) {
  const int64_t row_bytes = weight_bytes(F::kTraits, matrix.columns);
  const uint8_t *row = matrix.data + weight_bytes(F::kTraits, first), *end = matrix.data + matrix.rows * row_bytes;
  for (const uint32_t* grid = matrix.grid; row < end; row += row_bytes, out += stride) {
    for_steps<F, Level::kSecond>(row, columns, end, grid, ahead, [&](int64_t i, const ByteStep& step) SKV_READ {
      SKV_UNROLL for (int j = 0; j < kStepVecs; ++j) out[i].codes[j] = step.codes[j];
      out[i].scales = step.scales;
      if constexpr (kHasOffsets<F>) out[i].extras = step.extras;
    });
  }
}

// All that the rest of the code needs of one of ggml's formats.
struct StepDecoder {
  decltype(&decode_steps<weights::Q4_K>) decode;
  int raise, zero;
  bool has_offsets, is_signed;  // the latter after decoding
};

static StepDecoder decoder_of(WeightFormat format) {
  StepDecoder decoder{};
  WeightFormats::visit(format, [&]<class F>(F) {
    if constexpr (F::kTraits.ggml) {
      decoder = {decode_steps<F>, kRaise<F>, kZero<F>, kHasOffsets<F>, kIsSigned<F>};
    }
  });
  return decoder;
}

// Writes the values of a step's first `count` weights.
SKV_INLINE void widen_step(const StepDecoder& decoder, const ByteStep& step, int count, float* out) {
  Words codes[kStepVecs];
  transpose_quads(step.codes, codes);
  for (Words& each : codes) each ^= decoder.raise * weights::kEachByte;
  const float zero = decoder.zero - decoder.raise;
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int c = in_step(lane); c < lesser(count, in_step(lane) + kLaneColumns); c += kLanes) {
      const Vec values = (load_i8(reinterpret_cast<const uint8_t*>(codes) + c) - zero) * step.scales[lane];
      store(out + c, decoder.has_offsets ? values + step.extras[lane] : values);
    }
  }
}

static void unpack(const Matrix& matrix, float* out) {
  const Matrix row{matrix.data, 1, matrix.rows * matrix.columns, matrix.format, matrix.grid};  // rows are whole blocks
  const StepDecoder decoder = decoder_of(row.format);
  if (!decoder.decode) return unpack_floats(row.format, row.data, row.columns, out);
  constexpr int kStretch = 1024;
  ByteStep steps[kStretch / kStepColumns];
  for (int first = 0; first < row.columns; first += kStretch) {
    const int count = lesser(kStretch, row.columns - first);
    decoder.decode(row, first, count, steps, 0, 0);
    for (int c = 0; c < count; c += kStepColumns) {
      widen_step(decoder, steps[c / kStepColumns], count - c, out + first + c);
    }
  }
}

// Rounds up to a step of a token's values to signed bytes. A lane's scale is NaN if any of its values is.
SKV_INLINE void round_step(const StepDecoder& decoder, const float* x, int count, ByteStep& step) {
  static constexpr float kPadding[kLaneColumns] = {};
  const uint8_t* lanes[kLanes];
  SKV_UNROLL for (int lane = 0; lane < kLanes; ++lane) {
    lanes[lane] = reinterpret_cast<const uint8_t*>(in_step(lane) < count ? x + in_step(lane) : kPadding);
  }
  Words values[kLaneColumns];
  for (int c = 0; c < kLaneColumns; c += 4) load_columns(lanes, c * sizeof(float), values + c);
  Ints top{}, sums{};  // as integers, NaNs rank above infinity
  SKV_UNROLL for (const Words value : values) top = (Ints)abs((Vec)value) > top ? (Ints)abs((Vec)value) : top;
  const Vec scales = (Vec)top / 127.f, inverses = scales > 1e-37f ? 1.f / scales : Vec{};
  SKV_UNROLL for (int j = 0; j < kStepVecs; ++j) {
    Words codes{};
    SKV_UNROLL for (int i = 0; i < 4; ++i) {  // adding 1.5 * 2^23 rounds into a float's low bits
      codes |= ((Words)((Vec)values[4 * j + i] * inverses + 0x1.8p23f) & 0xffu) << 8 * i;
    }
    step.codes[j] = codes;
    sums = byte_dot<false>(sums, Words{} + weights::kEachByte, codes);
  }
  step.scales = scales;
  step.extras = decoder.has_offsets ? to_float(sums) * scales : (Vec)(sums * -decoder.zero);
}

static void round_token(WeightFormat format, const float* x, int columns, void* rounded) {
  const StepDecoder decoder = decoder_of(format);
  ByteStep* step = static_cast<ByteStep*>(rounded);
  for (int c = 0; c < columns; c += kStepColumns) round_step(decoder, x + c, columns - c, *step++);
}

}  // namespace skv::SKV_ISA
