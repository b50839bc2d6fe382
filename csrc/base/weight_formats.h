// The formats of a model's weights. Each is one struct, with its sizes and its decoder, and one name in WeightFormats.
// Those that come only from GGUF files are in base/ggml_formats.h.
//
// A row of a matrix is a run of blocks. A weight's value is its code times its group's scale. A decoder says where in a
// block those lie, and how they are written, by calling a reader that it is given. Each device has one reader, which
// returns as many values as suit it: kernels/weight_reader.h for the CPU, and cuda/multiply.cu for the GPU.
//
// | reader's method  | reads, from byte `at` of the block                                                    |
// | f16, f32         | one number                                                                            |
// | floats<Format>   | plain values, from the block's start                                                  |
// | int8             | signed bytes                                                                          |
// | nibbles          | 4 bits, less 8 or a given zero point. The low nibbles are the first half of a group.  |
// | doubled_e2m1     | nibbles in that order that are E2M1 floats, doubled, which makes them integers        |
// | e4m3_over_256    | finite E4M3 floats, whose bits are read as a float16's, which is 256 times smaller    |
#pragma once

#include <array>
#include <type_traits>

#include "base/ggml_formats.h"

namespace skv {
namespace weights {

// Plain floats have blocks too, since the kernels take no fewer columns at a time.
template <Format F>
struct Floats {
  static constexpr WeightTraits kTraits{format_name(F), 32, row_bytes(F, 32)};
  SKV_DECODER codes(const auto& block) { return block.template floats<F>(); }
};

using FP16 = Floats<Format::FP16>;
using BF16 = Floats<Format::BF16>;
using FP32 = Floats<Format::FP32>;

// ggml's.
struct Q8_0 {
  static constexpr WeightTraits kTraits{"Q8_0", 32, 34, 32, 32, 2};
  SKV_DECODER scale(const auto& block) { return block.f16(0); }
  SKV_DECODER codes(const auto& block) { return block.int8(2); }
};

// ggml's.
struct Q4_0 {
  static constexpr WeightTraits kTraits{"Q4_0", 32, 18, 32, 16, 2};
  SKV_DECODER scale(const auto& block) { return block.f16(0); }
  SKV_DECODER codes(const auto& block) { return block.nibbles(2); }
};

// Q4_0 with a whole number for a zero point, as AWQ and GPTQ have.
struct Q4_Z {
  static constexpr WeightTraits kTraits{"Q4_Z", 32, 20, 32, 16, 2};
  SKV_DECODER scale(const auto& block) { return block.f16(0); }
  SKV_DECODER codes(const auto& block) { return block.nibbles(2, block.f16(18)); }
};

// Its scale is half the checkpoint's, as a float16. ggml's MXFP4 has one byte for it.
struct MXFP4 {
  static constexpr WeightTraits kTraits{"MXFP4", 32, 18, 32, 16, 2};
  SKV_DECODER scale(const auto& block) { return block.f16(0); }
  SKV_DECODER codes(const auto& block) { return block.doubled_e2m1(2); }
};

// Its scale is 256 times the checkpoint's, as a float32, since float16 would round it.
struct FP8 {
  static constexpr WeightTraits kTraits{"FP8", 32, 36, 32, 32, 4};
  SKV_DECODER scale(const auto& block) { return block.f32(0); }
  SKV_DECODER codes(const auto& block) { return block.e4m3_over_256(4); }
};

// Q8_0 and Q4_0 from a GGUF file, on the CPU. Products with those above do not round the tokens.
struct Q8_0_GGML : Q8_0 {
  static constexpr WeightTraits kTraits = ggml_traits("Q8_0_GGML", 32, 34, 32, kSignedCodes);
};

struct Q4_0_GGML : Q4_0 {
  static constexpr WeightTraits kTraits = ggml_traits("Q4_0_GGML", 32, 18, 32, 8);
};

}  // namespace weights

// A format's place in WeightFormats. No file stores it.
enum class WeightFormat : int {};

// A list of formats, and the ways from one's place to its traits and its type.
template <class... F>
struct WeightTable {
  static constexpr std::array<WeightTraits, sizeof...(F)> kTraits{F::kTraits...};

  // Calls body(the format's struct).
  template <class Body>
  __attribute__((always_inline)) static constexpr void visit(WeightFormat format, Body body) {
    int place = 0;
    (void)((WeightFormat{place++} == format && (body(F{}), true)) || ...);
  }

  template <class Wanted>
  static constexpr WeightFormat kPlaceOf = [] {
    int place = 0;
    (void)((std::is_same_v<F, Wanted> || !++place) || ...);
    return WeightFormat{place};
  }();
};

using WeightFormats =
    WeightTable<weights::FP16, weights::BF16, weights::FP32, weights::Q8_0, weights::Q4_0, weights::Q4_Z,
                weights::MXFP4, weights::FP8, weights::Q8_0_GGML, weights::Q4_0_GGML, weights::Q4_1, weights::Q5_0,
                weights::Q5_1, weights::MXFP4_GGML, weights::Q2_K, weights::Q3_K, weights::Q4_K, weights::Q5_K,
                weights::Q6_K, weights::IQ4_NL, weights::IQ4_XS, weights::IQ2_XXS, weights::IQ2_XS, weights::IQ2_S,
                weights::IQ3_XXS, weights::IQ3_S, weights::IQ1_S, weights::IQ1_M>;

static constexpr const WeightTraits& traits_of(WeightFormat format) {
  return WeightFormats::kTraits[static_cast<int>(format)];
}

// The bytes of whole blocks.
static constexpr int64_t weight_bytes(const WeightTraits& traits, int64_t count) {
  return count / traits.block * traits.bytes;
}

}  // namespace skv
