// ggml's blocks to byte codes and scales: the CPU's reader for the decoders of base/ggml_formats.h.
#pragma once

#include <utility>

#include "kernels/weight_reader.h"

namespace skv::SKV_ISA {

constexpr int kVectorBytes = 4 * kLanes;

// Returns the vector whose lane i is value(i).
template <class Value>
SKV_INLINE constexpr Words lanes_of(Value value) {
  return [&]<int... I>(std::integer_sequence<int, I...>)
             SKV_READ { return Words{static_cast<uint32_t>(value(I))...}; }(std::make_integer_sequence<int, kLanes>{});
}

// Reads lanes that start at weight First of a block of F, and are Per weights apart. Where a vector is longer than a
// block, its upper half reads the block `next`.
template <class F, int First, int Per>
struct BlockReader {
  static constexpr int kBlock = F::kTraits.block, kWindow = 16, kUpper = kLanes / 2;
  static constexpr bool kTwoBlocks = kLanes * Per > kBlock;

  const uint8_t *block, *next;
  const uint32_t* words;  // the grid

  static constexpr int weight(int lane) { return (First + lane * Per) % kBlock; }

  template <class V>
  SKV_READ static V halves(V lower, V upper) {
    constexpr Words kLane = lanes_of([](int lane) { return lane; });
    return kLane < kUpper ? lower : upper;
  }

  SKV_READ Words first() const {
    constexpr Words kFirst = lanes_of(weight);
    return kFirst;
  }

  SKV_READ Vec f16(int at) const {
    if constexpr (kTwoBlocks) return halves(splat_f16(block + at), splat_f16(next + at));
    return splat_f16(block + at);
  }

  // Returns where a window starts that lies within the block and holds all lanes' fields, or -1 if there is none.
  template <int Width, class Where>
  static constexpr int window() {
    int start = F::kTraits.bytes - kWindow, last = 0;
    for (int lane = 0; lane < kLanes; ++lane) {
      const int bit = Where{}(weight(lane));
      if (bit / 8 < start) start = bit / 8;
      if (bit + Width - 1 > last) last = bit + Width - 1;
    }
    return last / 8 < start + kWindow ? start : -1;
  }

  template <int Width, class Where>
  SKV_READ Words field(Where) const {
    constexpr int kStart = window<Width, Where>();
    constexpr Words kShifts = lanes_of([](int lane) { return Where{}(weight(lane)) % 8; });
    Words bytes;
    if constexpr (kStart < 0) {
      static_assert(Width <= 4 && !kTwoBlocks, "scattered fields are read a byte each");
      bytes = lanes_of([&](int lane) SKV_READ { return block[Where{}(weight(lane)) / 8]; });
    } else {
      constexpr Words kPicks = lanes_of([](int lane) {
        const int bit = Where{}(weight(lane)), byte = bit / 8 - kStart;
        return 0x80800000u | (bit % 8 + Width > 8 ? byte + 1 : 0x80) << 8 | byte;
      });
      bytes = repeat<kWindow>(block + kStart);
      if constexpr (kTwoBlocks) bytes = halves(bytes, repeat<kWindow>(next + kStart));
      bytes = pick_bytes(bytes, kPicks);
    }
    return Width % 8 ? bytes >> kShifts & ((1u << Width) - 1) : bytes;
  }

  template <int Width, int Run, int To = 0>
  SKV_READ Words bits(int at) const {
    constexpr auto byte = [](int lane) { return weight(lane) / (Run * 8 / Width) * Run + weight(lane) % Run; };
    constexpr auto shift = [](int lane) { return weight(lane) / Run % (8 / Width) * Width - To; };
    constexpr Words kDown = lanes_of([=](int lane) { return shift(lane) > 0 ? shift(lane) : 0; });
    constexpr Words kUp = lanes_of([=](int lane) { return shift(lane) < 0 ? -shift(lane) : 0; });
    constexpr int kLower = byte(0), kHigher = byte(kUpper);
    Words bytes = repeat<Run>(block + at + kLower);
    if constexpr (kTwoBlocks || kHigher / Run != kLower / Run) {
      bytes = halves(bytes, repeat<Run>((kTwoBlocks ? next : block) + at + kHigher));
    }
    return bytes >> kDown << kUp & (((1u << Width) - 1) << To) * weights::kEachByte;
  }

  SKV_READ Words int8(int at) const { return bits<8, 32>(at); }
  SKV_READ Words nibbles(int at) const { return bits<4, 16>(at); }

  template <int8_t... Table>
  SKV_READ Words look_up(Words codes) const {
    static constexpr int8_t kTable[] = {Table...};
    return pick_bytes(repeat<sizeof kTable>(kTable), codes);
  }

  SKV_READ Words grid(Words index) const { return gather(words, index); }
  SKV_READ Vec to_float(Words x) const { return SKV_ISA::to_float((Ints)x); }
  SKV_READ Vec as_f32(Words x) const { return (Vec)x; }

  SKV_READ Vec as_f16(Words x) const {
    Halves narrow;
    store_u16(&narrow, x);
    return load_f16(&narrow);
  }
};

// Some columns of one row of weights, or of one token, as bytes. Each lane of `scales` and `extras` is for Per of them.
// A weight's extra is its offset, or its scale again if it has none. A token's is the sum of those columns' values.
template <int Columns, int Per>
struct ByteStep {
  static constexpr int kColumns = Columns, kPer = Per;
  static constexpr int kCodeVecs = Columns / kVectorBytes, kScaleVecs = Columns / Per / kLanes;

  Words codes[kCodeVecs];
  Vec scales[kScaleVecs], extras[kScaleVecs];
};

// A step is a block or a vector, whichever is longer.
template <class F, int Columns = (F::kTraits.block > kVectorBytes ? F::kTraits.block : kVectorBytes)>
using StepOf = ByteStep<Columns, (F::kTraits.group < Columns / kLanes ? F::kTraits.group : Columns / kLanes)>;

template <class F>
constexpr bool kHasOffsets = HasOffsets<F, BlockReader<F, 0, StepOf<F>::kPer>>;

// Calls body.operator()<i>() for each i below Count.
template <int Count, class Body>
SKV_INLINE void for_constants(Body body) {
  [&]<int... I>(std::integer_sequence<int, I...>)
      SKV_READ { (body.template operator()<I>(), ...); }(std::make_integer_sequence<int, Count>{});
}

// Decodes the step at `block`. If the row ends halfway through it, the upper half repeats the block `last`.
template <class F>
SKV_INLINE void decode_step(const uint8_t* block, const uint8_t* last, const uint32_t* grid, StepOf<F>& step) {
  using Step = StepOf<F>;
  const uint8_t* next = block < last ? block + F::kTraits.bytes : last;
  for_constants<Step::kScaleVecs>([&]<int J>() SKV_READ {
    const BlockReader<F, J * kLanes * Step::kPer, Step::kPer> reader{block, next, grid};
    step.extras[J] = step.scales[J] = F::scale(reader);
    if constexpr (kHasOffsets<F>) step.extras[J] = F::offset(reader);
  });
  for_constants<Step::kCodeVecs>(
      [&]<int J>() SKV_READ { step.codes[J] = F::codes(BlockReader<F, J * kVectorBytes, 4>{block, next, grid}); });
}

// Decodes `count` weights, which are whole blocks.
template <class F>
__attribute__((noinline)) static void decode_steps(const uint8_t* blocks, int count, const uint32_t* grid,
                                                   StepOf<F>* steps) {
  const uint8_t* last = blocks + weight_bytes(F::kTraits, count) - F::kTraits.bytes;
  for (; blocks <= last; blocks += weight_bytes(F::kTraits, StepOf<F>::kColumns)) {
    decode_step<F>(blocks, last, grid, *steps++);
  }
}

// Writes the values of the first `count` weights of some steps.
template <class Step, bool Offsets>
static void widen_steps(const Step* steps, int count, float zero, float* out) {
  for (; count > 0; count -= Step::kColumns, out += Step::kColumns, ++steps) {
    const auto* codes = reinterpret_cast<const uint8_t*>(steps->codes);
    const auto *scales = reinterpret_cast<const float*>(steps->scales),
               *offsets = reinterpret_cast<const float*>(steps->extras);
    for (unsigned c = 0, end = lesser(count, Step::kColumns); c < end; c += kLanes) {
      const Vec values = (load_i8(codes + c) - zero) * scales[c / Step::kPer];
      store(out + c, Offsets ? values + offsets[c / Step::kPer] : values);
    }
  }
}

template <class F>
static void unpack_blocks(const uint8_t* blocks, int count, const uint32_t* grid, float* out) {
  constexpr int kStretch = 1024;
  StepOf<F> steps[kStretch / StepOf<F>::kColumns];
  for (int first = 0; first < count; first += kStretch) {
    const int some = lesser(kStretch, count - first);
    decode_steps<F>(blocks + weight_bytes(F::kTraits, first), some, grid, steps);
    widen_steps<StepOf<F>, kHasOffsets<F>>(steps, some, F::kTraits.zero % kSignedCodes, out + first);
  }
}

static void unpack(const Matrix& matrix, float* out) {
  WeightFormats::visit(matrix.format, [&]<class F>(F) {
    const int count = matrix.rows * matrix.columns;  // rows are whole blocks, so they make one long row
    if constexpr (F::kTraits.ggml) {
      unpack_blocks<F>(matrix.data, count, matrix.grid, out);
    } else {
      unpack_floats<F>(matrix.data, count, out);
    }
  });
}

}  // namespace skv::SKV_ISA
