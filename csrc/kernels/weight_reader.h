// A model's weights to floats: the CPU's reader for the decoders of base/weight_formats.h.
#pragma once

#include "kernels/codec.h"

#define SKV_READ __attribute__((always_inline))

namespace skv::SKV_ISA {

// Reads vector `j` of a block.
struct WeightReader {
  const uint8_t* block;
  int j;

  SKV_READ Vec f16(int at) const { return splat_f16(block + at); }
  SKV_READ float f32(int at) const { return load<float>(block + at); }

  template <Format F>
  SKV_READ Vec floats() const {
    return load_codes<F, false>(block, j);
  }

  SKV_READ Vec int8(int at) const { return load_i8(block + at + kLanes * j); }
  SKV_READ Vec nibbles(int at) const { return load_i4(block + at + kLanes * (j % kHalfVecs), j >= kHalfVecs); }
  SKV_READ Vec nibbles(int at, Vec zero) const { return nibbles(at) + (8.f - zero); }

  // From 2 on, a code's low three bits are a float's exponent and first fraction bit.
  SKV_READ Vec doubled_e2m1(int at) const {
    const Ints codes = truncate(nibbles(at)) + 8, magnitude = codes & 7;
    const Ints bits = magnitude < 2 ? (Ints)to_float(magnitude) : (magnitude << 22) + (127 << 23);
    return (Vec)((Words)bits | (Words)(codes & 8) << 28);
  }

  // Extending a code's sign sets two bits, and the mask clears the exponent's.
  SKV_READ Vec e4m3_over_256(int at) const {
    const uint8_t* from = block + at + kLanes * j;
    Halves halves;
    SKV_UNROLL for (int i = 0; i < kLanes; ++i) halves[i] = static_cast<int8_t>(from[i]);
    halves = halves << 7 & 0xbf80;
    return load_f16(&halves);
  }
};

// The values of vector `j` of a block.
template <class F>
SKV_INLINE Vec load_weights(const uint8_t* block, int j) {
  const WeightReader reader{block, j};
  if constexpr (F::kTraits.group == 0) {
    return F::codes(reader);
  } else {
    return F::codes(reader) * F::scale(reader);
  }
}

static void unpack_floats(WeightFormat format, const uint8_t* blocks, int count, float* out) {
  WeightFormats::visit(format, [&]<class F>(F) {
    if constexpr (!F::kTraits.ggml) {
      constexpr int kBlock = F::kTraits.block;
      const uint8_t* block = blocks;
      for (float *to = out, *end = out + count; to < end; to += kBlock, block += F::kTraits.bytes) {
        SKV_UNROLL for (int j = 0; j < kBlock / kLanes; ++j) store(to + j * kLanes, load_weights<F>(block, j));
      }
    }
  });
}

}  // namespace skv::SKV_ISA
