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

// Reads a block of F for the four weights from `place` on.
template <class F>
struct BlockReader {
  const uint8_t* block;  // aligned as a block of a matrix is
  unsigned place;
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

  __device__ uint32_t first() const { return place; }
  __device__ float f16(int at) const { return as_f16(half_word(at)); }

  // A field whose width is a power of two starts on a multiple of it.
  template <int Width, class Where>
  __device__ uint32_t field(Where where) const {
    const unsigned bit = where(place);
    if constexpr (Width == 16) return half_word(bit / 8);
    const uint32_t upper = 8 % Width ? block[(bit + Width - 1) / 8] << 8 : 0;
    return (block[bit / 8] | upper) >> bit % 8 & ((1u << Width) - 1);
  }

  template <int Width, int Run, int To = 0>
  __device__ uint32_t bits(int at) const {
    const uint32_t bytes = word(at + place / (Run * 8 / Width) * Run + place % Run);
    return (bytes >> place / Run % (8 / Width) * Width & ((1u << Width) - 1) * weights::kEachByte) << To;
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

  __device__ uint32_t grid(uint32_t index) const { return __ldg(words + index); }
  __device__ float to_float(uint32_t x) const { return x; }
  __device__ float as_f32(uint32_t x) const { return __uint_as_float(x); }
  __device__ float as_f16(uint32_t x) const { return __half2float(__ushort_as_half(x)); }
};

// Whether a GPU reads F's blocks as they are. It rounds no tokens, so Q8_0 and Q4_0 serve for GGUF's too.
template <class F>
constexpr bool kIsStaged =
    F::kTraits.ggml && !std::is_same_v<F, weights::Q8_0_GGML> && !std::is_same_v<F, weights::Q4_0_GGML>;

constexpr int kStagedColumns = 256;

// Some columns of a row, which four lanes copy to shared memory together, since a decoder reads a few bytes at a time.
template <class F>
struct StagedBlocks {
  static constexpr int kColumns = kStagedColumns, kBytes = kColumns / F::kTraits.block * F::kTraits.bytes;
  // The copy is of aligned chunks of 16 bytes. An odd number of them puts neighbouring rows in different banks.
  static constexpr int kChunks = (kBytes + 30) / 16 | 1;

  const uint8_t* blocks;
  const uint32_t* grid;

  // Starts the copy, for lane t. The chunks at a matrix's ends may hold bytes that are not its own, which no one reads.
  __device__ void fetch(const PackedMatrix& matrix, int64_t row, int span, int t, uint4* chunks) {
    const int row_bytes = matrix.columns / F::kTraits.block * F::kTraits.bytes;
    const uint8_t* begin = matrix.data + row * row_bytes + span * kBytes;
    const int skipped = reinterpret_cast<uintptr_t>(begin) % 16, end = skipped + min(kBytes, row_bytes - span * kBytes);
    __syncwarp();  // all have read the last copy
#pragma unroll
    for (int first = 0; first < kChunks; first += 4) {
      const int chunk = first + t;
      if (16 * chunk < end) __pipeline_memcpy_async(chunks + chunk, begin - skipped + 16 * chunk, 16);
    }
    __pipeline_commit();
    blocks = reinterpret_cast<const uint8_t*>(chunks) + skipped, grid = matrix.grid;
  }

  __device__ void await() const {
    __pipeline_wait_prior(0);
    __syncwarp();
  }

  // Returns the reader for `ahead` columns past one that is a multiple of 16.
  __device__ BlockReader<F> at(unsigned column, unsigned ahead = 0) const {
    return {blocks + column / F::kTraits.block * F::kTraits.bytes, column % F::kTraits.block | ahead, grid};
  }
};

}  // namespace skv::cuda
