// ggml's blocks to byte codes and scales: the CPU's reader for the decoders of base/ggml_formats.h.
#pragma once

#include <utility>

#include "kernels/weight_reader.h"

namespace skv::SKV_ISA {

// Calls body.operator()<i>() for each i below Count.
template <int Count, class Body>
SKV_INLINE void for_constants(Body body) {
  [&]<int... I>(std::integer_sequence<int, I...>)
      SKV_READ { (body.template operator()<I>(), ...); }(std::make_integer_sequence<int, Count>{});
}

// Returns the vector whose first Count lanes are value(lane).
template <class V = Words, int Count = kLanes, class Value>
SKV_INLINE constexpr V lanes_of(Value value) {
  using Lane = std::remove_reference_t<decltype(V{}[0])>;
  return [&]<int... I>(std::integer_sequence<int, I...>)
             SKV_READ { return V{static_cast<Lane>(value(I))...}; }(std::make_integer_sequence<int, Count>{});
}

// Reads a run of F's blocks. Lane i starts at the run's weight First + Order(i).
template <class F, int First, int (*Order)(int)>
struct BlockReader {
  static constexpr int kBlock = F::kTraits.block, kBytes = F::kTraits.bytes, kWindow = 16, kUpper = kLanes / 2;
  static constexpr int kBlocks = Order(kLanes - 1) / kBlock + 1, kStart = First / kBlock * kBytes;

  const uint8_t* blocks;
  const uint32_t* words;  // the grid

  static constexpr int weight(int lane) { return (First + Order(lane)) % kBlock; }
  static constexpr int block_of(int lane) { return Order(lane) / kBlock; }
  SKV_READ const uint8_t* block(int index) const { return blocks + kStart + index * kBytes; }

  // Unless they are pinned, GCC 12 may merge a broadcast into the blend, and crash.
  SKV_READ static Words halves(Words lower, Words upper) {
    constexpr Words kLane = lanes_of([](int lane) { return lane; });
    return (Words)(kLane < kUpper ? pinned((Ints)lower) : pinned((Ints)upper));
  }

  // Gives each lane its block's value, from a vector that starts with one for each block.
  SKV_READ static Vec by_block(Vec values) {
    constexpr Words kPicks = lanes_of(block_of);
    return pick_lanes(values, kPicks);
  }

  SKV_READ Words first() const {
    constexpr Words kFirst = lanes_of(weight);
    return kFirst;
  }

  SKV_READ Vec f16(int at) const {
    if constexpr (kBlocks == 1) return splat_f16(block(0) + at);
    const Halves each = lanes_of<Halves, kBlocks>([&](int i) SKV_READ { return load<uint16_t>(block(i) + at); });
    return by_block(load_f16(&each));
  }

  // Returns where a window starts that lies within the block and holds all lanes' fields, or -1 if there is none.
  template <int Width, class Where>
  static constexpr int window() {
    int start = kBytes - kWindow, last = 0;
    for (int lane = 0; lane < kLanes; ++lane) {
      const int bit = Where{}(weight(lane));
      if (bit / 8 < start) start = bit / 8;
      if (bit + Width - 1 > last) last = bit + Width - 1;
    }
    return last / 8 < start + kWindow ? start : -1;
  }

  template <int Width, class Where>
  SKV_READ Words field(Where) const {
    constexpr int kAt = window<Width, Where>();
    constexpr Words kShifts = lanes_of([](int lane) { return Where{}(weight(lane)) % 8; });
    Words bytes;
    if constexpr (kBlocks > 1 && Where{}(0) == Where{}(kBlock - 1)) {
      static_assert(Width == 8, "a field of a whole block is a byte");
      bytes = (Words)by_block((Vec)lanes_of<Words, kBlocks>([&](int i) SKV_READ { return block(i)[Where{}(0) / 8]; }));
    } else if constexpr (kAt < 0) {
      static_assert(Width <= 4 && kBlocks == 1, "scattered fields are read a byte each");
      bytes = lanes_of([&](int lane) SKV_READ { return block(0)[Where{}(weight(lane)) / 8]; });
    } else {
      static_assert(kBlocks == 1 || (kBlocks == 2 && kUpper >= 4), "a window takes four lanes");
      constexpr Words kPicks = lanes_of([](int lane) {
        const int bit = Where{}(weight(lane)), byte = bit / 8 - kAt;
        return 0x80800000u | (bit % 8 + Width > 8 ? byte + 1 : 0x80) << 8 | byte;
      });
      bytes = repeat<kWindow>(block(0) + kAt);
      if constexpr (kBlocks == 2) bytes = halves(bytes, repeat<kWindow>(block(1) + kAt));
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
    Words bytes = repeat<Run>(block(0) + at + kLower);
    if constexpr (kBlocks == 2 || kHigher / Run != kLower / Run) {
      bytes = halves(bytes, repeat<Run>(block(kBlocks - 1) + at + kHigher));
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

}  // namespace skv::SKV_ISA
