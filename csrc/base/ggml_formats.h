// ggml's quantized types, whose blocks stay as a GGUF file has them. base/weight_formats.h lists them in its table.
//
// A weight's value is (code - zero) * scale + offset. A decoder is written for one 32-bit lane, which holds four
// consecutive weights' codes as bytes, or one group's scale or offset. A reader has one lane on the GPU
// (cuda/block_span.cuh), and a vector of them on the CPU (kernels/block_reader.h).
//
// | reader's method           | returns                                                                              |
// | first                     | the place in the block of the lane's first weight                                    |
// | f16(at)                   | the float16 at byte `at`                                                             |
// | field<Width>(where)       | the number that starts at bit where(first) of the block, and lies within two bytes   |
// | bits<Width, Run, To>(at)  | four codes, moved up by To bits. From byte `at`, Run bytes hold as many weights in   |
// |                           | their lowest Width bits, then as many in the next, until they are full               |
// | look_up<Table...>(codes)  | each code's entry of 16                                                              |
// | grid(index)               | a word of the type's grid, which is a table of signed bytes that the caller supplies |
// | to_float, as_f16, as_f32  | a lane's value as a float, or the float that its bits spell                          |
#pragma once

#include "base/weight_traits.h"

namespace skv::weights {

constexpr uint32_t kEachByte = 0x01010101u;

// Moves each of four bits to the bottom of a byte.
SKV_DECODER spread(auto nibble) { return nibble * 0x00204081u & kEachByte; }

// Reads one bit for each weight, in order from byte At.
template <int At>
SKV_DECODER bit_each(const auto& block) {
  return spread(block.template field<4>([](int i) { return 8 * At + i; }));
}

// Reads Width bits for every Per weights, in order from byte At.
template <int At, int Width, int Per>
SKV_DECODER packed(const auto& block) {
  return block.template field<Width>([](int i) { return 8 * At + i / Per * Width; });
}

struct Q4_1 {
  static constexpr WeightTraits kTraits = ggml_traits("Q4_1", 32, 20, 32);
  SKV_DECODER scale(const auto& block) { return block.f16(0); }
  SKV_DECODER offset(const auto& block) { return block.f16(2); }
  SKV_DECODER codes(const auto& block) { return block.template bits<4, 16>(4); }
};

struct Q5_0 {
  static constexpr WeightTraits kTraits = ggml_traits("Q5_0", 32, 22, 32, 16);
  SKV_DECODER scale(const auto& block) { return block.f16(0); }
  SKV_DECODER codes(const auto& block) { return block.template bits<4, 16>(6) | bit_each<2>(block) << 4; }
};

struct Q5_1 : Q4_1 {
  static constexpr WeightTraits kTraits = ggml_traits("Q5_1", 32, 24, 32);
  SKV_DECODER codes(const auto& block) { return block.template bits<4, 16>(8) | bit_each<4>(block) << 4; }
};

// Its scale is a power of two, and its codes are E2M1 floats. Those are doubled here, and the scale halved.
struct MXFP4_GGML {
  static constexpr WeightTraits kTraits = ggml_traits("MXFP4_GGML", 32, 17, 32, 12);
  SKV_DECODER scale(const auto& block) {
    const auto exponent = packed<0, 8, 32>(block);
    return block.as_f32(exponent < 2u ? (exponent + 1u) << 21 : (exponent - 1u) << 23);
  }
  SKV_DECODER codes(const auto& block) {
    return block.template look_up<12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0>(
        block.template bits<4, 16>(1));
  }
};

// The k-quants. A group's scale, and any offset, is a small integer times a float16 of the block.

struct Q2_K {
  static constexpr WeightTraits kTraits = ggml_traits("Q2_K", 256, 84, 16);
  SKV_DECODER scale(const auto& block) { return block.f16(80) * block.to_float(packed<0, 8, 16>(block) & 15u); }
  SKV_DECODER offset(const auto& block) { return -block.f16(82) * block.to_float(packed<0, 8, 16>(block) >> 4); }
  SKV_DECODER codes(const auto& block) { return block.template bits<2, 32>(16); }
};

struct Q3_K {
  static constexpr WeightTraits kTraits = ggml_traits("Q3_K", 256, 110, 16, 4);
  SKV_DECODER scale(const auto& block) {
    const auto low = block.template field<4>([](int i) { return 8 * (96 + i / 16 % 8) + i / 128 * 4; });
    const auto high = block.template field<2>([](int i) { return 8 * (104 + i / 16 % 4) + i / 64 * 2; });
    return block.f16(108) * (block.to_float(low | high << 4) - 32.f);
  }
  SKV_DECODER codes(const auto& block) { return block.template bits<2, 32>(32) | block.template bits<1, 32, 2>(0); }
};

struct Q4_K {
  static constexpr WeightTraits kTraits = ggml_traits("Q4_K", 256, 144, 32);

  // The first four groups have six bits of the bytes from At. The others have the two bits that those leave, above a
  // nibble of the bytes from 12.
  template <int At, int Nibble>
  SKV_DECODER six_bits(const auto& block) {
    const auto own = block.template field<8>([](int i) { return 8 * (At + i / 32 % 4); });
    const auto low = block.template field<4>([](int i) { return 8 * (12 + i / 32 % 4) + 4 * Nibble; });
    return block.to_float(block.first() < 128u ? own & 63u : (own >> 2 & 48u) | low);
  }

  SKV_DECODER scale(const auto& block) { return block.f16(0) * six_bits<4, 0>(block); }
  SKV_DECODER offset(const auto& block) { return -block.f16(2) * six_bits<8, 1>(block); }
  SKV_DECODER codes(const auto& block) { return block.template bits<4, 32>(16); }
};

struct Q5_K : Q4_K {
  static constexpr WeightTraits kTraits = ggml_traits("Q5_K", 256, 176, 32);
  SKV_DECODER codes(const auto& block) { return block.template bits<4, 32>(48) | block.template bits<1, 32, 4>(16); }
};

struct Q6_K {
  static constexpr WeightTraits kTraits = ggml_traits("Q6_K", 256, 210, 16, 32);
  SKV_DECODER scale(const auto& block) {
    return block.f16(208) * (block.to_float(packed<192, 8, 16>(block) ^ 128u) - 128.f);
  }
  SKV_DECODER codes(const auto& block) { return block.template bits<4, 64>(0) | block.template bits<2, 32, 4>(128); }
};

// The i-quants of four bits, whose levels are spaced unevenly.

SKV_DECODER uneven_levels(const auto& block, int at) {
  return block.template look_up<-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113>(
      block.template bits<4, 16>(at));
}

struct IQ4_NL {
  static constexpr WeightTraits kTraits = ggml_traits("IQ4_NL", 32, 18, 32, kSignedCodes);
  SKV_DECODER scale(const auto& block) { return block.f16(0); }
  SKV_DECODER codes(const auto& block) { return uneven_levels(block, 2); }
};

struct IQ4_XS {
  static constexpr WeightTraits kTraits = ggml_traits("IQ4_XS", 256, 136, 32, kSignedCodes);
  SKV_DECODER scale(const auto& block) {
    return block.f16(0) * (block.to_float(packed<4, 4, 32>(block) | packed<2, 2, 32>(block) << 4) - 32.f);
  }
  SKV_DECODER codes(const auto& block) { return uneven_levels(block, 8); }
};

// The i-quants of two and three bits. Four or eight weights have their magnitudes in a row of a grid, and signs apart.

// Returns the lane's half of a grid's row of eight.
SKV_DECODER half_row(const auto& block, auto row) { return block.grid(row * 2u + (block.first() >> 2 & 1u)); }

// Returns the lane's half of eight signs, a byte each. Seven are given, and the last makes the negative ones even.
SKV_DECODER even_signs(const auto& block, auto seven) {
  const auto parity = 0x6996u >> ((seven ^ seven >> 4) & 15u) & 1u;
  return spread((seven | parity << 7) >> (block.first() & 4u) & 15u);
}

// Returns 64 plus or minus each magnitude.
SKV_DECODER with_signs(auto magnitudes, auto negative) {
  return ((magnitudes | 64 * kEachByte) ^ ((negative << 7) - negative)) + negative;
}

SKV_DECODER odd(const auto& block, auto half) { return block.to_float(half * 2u + 1u); }

struct IQ2_XXS {
  static constexpr WeightTraits kTraits = ggml_traits("IQ2_XXS", 256, 66, 32, 64);
  static constexpr int kGridWords = 512;
  SKV_DECODER scale(const auto& block) {
    return block.f16(0) * 0.125f * odd(block, block.template field<4>([](int i) { return 8 * 6 + i / 32 * 64 + 28; }));
  }
  SKV_DECODER codes(const auto& block) {
    const auto row = block.template field<8>([](int i) { return 8 * (2 + i / 32 * 8 + i / 8 % 4); });
    const auto signs = block.template field<7>([](int i) { return 8 * 6 + i / 32 * 64 + i / 8 % 4 * 7; });
    return with_signs(half_row(block, row), even_signs(block, signs));
  }
};

struct IQ2_XS {
  static constexpr WeightTraits kTraits = ggml_traits("IQ2_XS", 256, 74, 16, 64);
  static constexpr int kGridWords = 1024;
  SKV_DECODER scale(const auto& block) { return block.f16(0) * 0.125f * odd(block, packed<66, 4, 16>(block)); }
  SKV_DECODER codes(const auto& block) {
    const auto both = packed<2, 16, 8>(block);
    return with_signs(half_row(block, both & 511u), even_signs(block, both >> 9));
  }
};

struct IQ2_S {
  static constexpr WeightTraits kTraits = ggml_traits("IQ2_S", 256, 82, 16, 64);
  static constexpr int kGridWords = 2048;
  SKV_DECODER scale(const auto& block) { return block.f16(0) * 0.125f * odd(block, packed<74, 4, 16>(block)); }
  SKV_DECODER codes(const auto& block) {
    return with_signs(half_row(block, packed<2, 8, 8>(block) | packed<66, 2, 8>(block) << 8), bit_each<34>(block));
  }
};

struct IQ3_XXS {
  static constexpr WeightTraits kTraits = ggml_traits("IQ3_XXS", 256, 98, 32, 64);
  static constexpr int kGridWords = 256;
  SKV_DECODER scale(const auto& block) {
    return block.f16(0) * 0.25f * odd(block, block.template field<4>([](int i) { return 8 * 66 + i / 32 * 32 + 28; }));
  }
  SKV_DECODER codes(const auto& block) {
    const auto signs = block.template field<7>([](int i) { return 8 * 66 + i / 32 * 32 + i / 8 % 4 * 7; });
    return with_signs(block.grid(packed<2, 8, 4>(block)), even_signs(block, signs));
  }
};

struct IQ3_S {
  static constexpr WeightTraits kTraits = ggml_traits("IQ3_S", 256, 110, 32, 64);
  static constexpr int kGridWords = 512;
  SKV_DECODER scale(const auto& block) { return block.f16(0) * odd(block, packed<106, 4, 32>(block)); }
  SKV_DECODER codes(const auto& block) {
    return with_signs(block.grid(packed<2, 8, 4>(block) | packed<66, 1, 4>(block) << 8), bit_each<74>(block));
  }
};

// The i-quants of one bit. Eight weights are a grid's row of -1, 0 and 1, moved up or down by an eighth.

// Returns 17 plus each weight in eighths.
SKV_DECODER eighths(const auto& block, auto row, auto down) {
  return ((half_row(block, row) & 3 * kEachByte) ^ 2 * kEachByte) << 3 | ((down - 1u) & 2 * kEachByte);
}

struct IQ1_S {
  static constexpr WeightTraits kTraits = ggml_traits("IQ1_S", 256, 50, 32, 17);
  static constexpr int kGridWords = 4096;
  SKV_DECODER scale(const auto& block) {
    return block.f16(0) * 0.125f * odd(block, packed<34, 16, 32>(block) >> 12 & 7u);
  }
  SKV_DECODER codes(const auto& block) {
    const auto shared = packed<34, 16, 32>(block), high = shared >> (block.first() >> 3 & 3u) * 3u & 7u;
    return eighths(block, packed<2, 8, 8>(block) | high << 8, shared >> 15);
  }
};

struct IQ1_M {
  static constexpr WeightTraits kTraits = ggml_traits("IQ1_M", 256, 56, 16, 17);
  static constexpr int kGridWords = 4096;

  // The block's float16 lies in the top nibbles of the four 16-bit words that hold the groups' scales.
  template <int Word>
  SKV_DECODER nibble(const auto& block) {
    return block.template field<4>([](int) { return 8 * 48 + 16 * Word + 12; }) << 4 * Word;
  }

  SKV_DECODER scale(const auto& block) {
    const auto own = block.template field<3>([](int i) { return 8 * 48 + i / 64 * 16 + i / 16 % 4 * 3; });
    const auto shared = nibble<0>(block) | nibble<1>(block) | nibble<2>(block) | nibble<3>(block);
    return block.as_f16(shared) * 0.125f * odd(block, own);
  }
  SKV_DECODER codes(const auto& block) {
    const auto high = packed<32, 4, 8>(block);
    return eighths(block, packed<0, 8, 8>(block) | (high & 7u) << 8, high >> 3);
  }
};

}  // namespace skv::weights
