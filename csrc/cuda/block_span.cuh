// Reading ggml's blocks, as they are, on the GPU: the reader for the decoders of base/ggml_formats.h.
//
// tests/cpp/weights_test.cpp runs this file on the host, so it uses only the intrinsics that the tests imitate.
#pragma once

#ifdef __CUDACC__
#include <cuda_fp16.h>
#include <cuda_pipeline_primitives.h>
#endif

#include "cuda/layers.h"

namespace skv::cuda {

// Reads a block of F for the four weights from `place` + `lane` on. The first is the same in all lanes, and mostly a
// constant. The two have no bit in common, so each adds its own part to where a field lies, and the lane's part is
// worked out only once.
template <class F>
struct BlockReader {
  const uint8_t* block;  // aligned as a block of a matrix is
  unsigned place, lane;
  const uint32_t* words;  // the grid

  __device__ uint32_t half_word(int at) const {
    if constexpr (F::kTraits.bytes % 2) return block[at] | block[at + 1] << 8;
    return *reinterpret_cast<const uint16_t*>(block + at);
  }

  // In a block of whole words, every field of codes starts on one.
  __device__ uint32_t word(int at) const {
    if constexpr (F::kTraits.bytes % 4) return half_word(at) | half_word(at + 2) << 16;
    return *reinterpret_cast<const uint32_t*>(block + at);
  }

  __device__ uint32_t first() const { return place | lane; }
  __device__ float f16(int at) const { return as_f16(half_word(at)); }

  // A field whose width is a power of two starts on a multiple of it. Another may have one byte after it read.
  template <int Width, class Where>
  __device__ uint32_t field(Where where) const {
    const unsigned fixed = where(place), bit = fixed % 8 + where(lane) - where(0);
    const int at = bit / 8 + fixed / 8;
    if constexpr (Width == 16) return half_word(at);
    const uint32_t upper = 8 % Width ? block[at + 1] << 8 : 0;
    return (block[at] | upper) >> bit % 8 & ((1u << Width) - 1);
  }

  template <int Width, int Run, int To = 0>
  __device__ uint32_t bits(int at) const {
    const auto offset = [](unsigned i) -> int { return i / (Run * 8 / Width) * Run + i % Run; };
    const uint32_t bytes = word(offset(lane) + (at + offset(place)));
    return (bytes >> first() / Run % (8 / Width) * Width & ((1u << Width) - 1) * weights::kEachByte) << To;
  }

  template <int... Table>
  __device__ uint32_t look_up(uint32_t codes) const {
    constexpr int kTable[] = {Table...};
    uint32_t table[4] = {};
#pragma unroll
    for (int i = 0; i < 16; ++i) table[i / 4] |= (kTable[i] & 0xffu) << i % 4 * 8;
    const uint32_t picks = __byte_perm(codes | codes >> 4, 0, 0x4420);  // the four side by side
    return __byte_perm(__byte_perm(table[0], table[1], picks & 0x7777), __byte_perm(table[2], table[3], picks & 0x7777),
                       0x3210 | (picks & 0x8888) >> 1);
  }

  __device__ uint32_t grid(uint32_t index) const { return words[index]; }
  __device__ float to_float(uint32_t x) const { return x; }
  __device__ float as_f32(uint32_t x) const { return __uint_as_float(x); }
  __device__ float as_f16(uint32_t x) const { return __half2float(__ushort_as_half(x)); }
};

// Whether a GPU reads F's blocks as they are. It rounds no tokens, so Q8_0 and Q4_0 serve for GGUF's too.
template <class F>
constexpr bool kIsStaged =
    F::kTraits.ggml && !std::is_same_v<F, weights::Q8_0_GGML> && !std::is_same_v<F, weights::Q4_0_GGML>;

template <class F>
constexpr int kGridWords = 0;
template <class F>
  requires requires { F::kGridWords; }
constexpr int kGridWords<F> = F::kGridWords;

constexpr int kStagedColumns = 256;

// Some columns of a row, which four lanes copy to shared memory together, since a decoder reads a few bytes at a time.
template <class F>
struct StagedBlocks {
  static constexpr int kColumns = kStagedColumns, kBytes = kColumns / F::kTraits.block * F::kTraits.bytes;
  // The copy is of aligned chunks of 16 bytes. An odd number of them puts neighbouring rows in different banks.
  static constexpr int kChunks = (kBytes + 30) / 16 | 1;

  const uint8_t* blocks;
  const uint32_t* grid;

  static __device__ int row_bytes(const PackedMatrix& matrix) {
    return matrix.columns / F::kTraits.block * F::kTraits.bytes;
  }

  // Starts lane t's part of the copy of a row's span, which may lie past the row's end, and returns where it will be.
  // The chunks at a matrix's ends may hold bytes that are not its own, which no one uses.
  static __device__ const uint8_t* fetch(const uint8_t* row, int row_bytes, int span, int t, uint4* chunks) {
    const uint8_t* begin = row + span * kBytes;
    const int skipped = reinterpret_cast<uintptr_t>(begin) % 16, bytes = min(kBytes, row_bytes - span * kBytes);
    const int left = bytes > 0 ? skipped + bytes - 16 * t : 0;
    const uint4* source = reinterpret_cast<const uint4*>(begin - skipped) + t;
#pragma unroll
    for (int i = 0; i < (kBytes + 30) / 16; i += 4) {
      if (16 * i < left) __pipeline_memcpy_async(chunks + t + i, source + i, 16);
    }
    return reinterpret_cast<const uint8_t*>(chunks) + skipped;
  }

  // Returns the reader for the weights from `column` + `lane` on, which lie in one group.
  __device__ BlockReader<F> at(unsigned column, unsigned lane = 0) const {
    return {blocks + column / F::kTraits.block * F::kTraits.bytes, column % F::kTraits.block, lane, grid};
  }

  // A step is 32 columns, of which lane t of four has two halves of four. They are neighbours if the step is one group,
  // and then share much of their decoding. Otherwise each half of the step is a group.
  static constexpr int kLaneColumns = F::kTraits.group / 4, kHalfColumns = F::kTraits.group == 32 ? 4 : 16;

  __device__ uint32_t codes(int step, int half, int t) const {
    return F::codes(at(step * 32 + half * kHalfColumns, t * kLaneColumns));
  }
  __device__ BlockReader<F> group(int step, int half) const { return at(step * 32 + half * (32 - F::kTraits.group)); }
};

}  // namespace skv::cuda
