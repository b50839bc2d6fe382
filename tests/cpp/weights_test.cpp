// ggml's blocks: each instruction set against the GPU's reader, which runs here on the host.
// tests/python/ops/test_packed.py compares the CPU with the gguf package.
#include <gtest/gtest.h>

#include <random>

#include "host_intrinsics.h"
// This needs the intrinsics above.
#include "cuda/block_span.cuh"
#include "kernels/dispatch.h"
#include "model/layers.h"

namespace skv {
namespace {

// Reads a row as four lanes of a GPU do.
template <class F>
std::vector<float> read_row(const cuda::PackedMatrix& matrix, int row) {
  using Staged = cuda::StagedBlocks<F>;
  std::vector<float> values(matrix.columns);
  std::vector<uint4> chunks(Staged::kChunks);
  Staged staged{nullptr, matrix.grid};
  const int bytes = Staged::row_bytes(matrix);
  for (int first = 0; first < matrix.columns; first += 4) {
    const int span = first / Staged::kColumns, within = first % Staged::kColumns;
    for (int t = 0; within == 0 && t < 4; ++t) {
      staged.blocks = Staged::fetch(matrix.data + row * bytes, bytes, span, t, chunks.data());
    }
    const int step = within / 32, half = within / 16 % 2, t = within / 4 % 4;
    const int column = first / 32 * 32 + half * Staged::kHalfColumns + t * Staged::kLaneColumns;
    const auto group = staged.group(step, half);
    const uint32_t codes = staged.codes(step, half, t);
    const float scale = F::scale(group);
    for (int i = 0; i < 4; ++i) {
      values[column + i] = (static_cast<int8_t>(codes >> 8 * i) - F::kTraits.zero % kSignedCodes) * scale;
      if constexpr (HasOffsets<F, cuda::BlockReader<F>>) values[column + i] += F::offset(group);
    }
  }
  return values;
}

// A matrix of random blocks, and the GPU's values for it, of which none is large.
struct RandomMatrix {
  RandomMatrix(WeightFormat format, int rows, int columns, decltype(&read_row<weights::Q4_K>) read) {
    const WeightTraits& traits = traits_of(format);
    std::mt19937 random(1);
    for (uint32_t& word : grid) word = random() & 0x3f3f3f3fu;
    std::vector<uint4> block(ceil_div(traits.bytes, sizeof(uint4)));
    while (std::ssize(values) < rows * columns) {
      for (uint4& words : block)
        words = {uint32_t(random()), uint32_t(random()), uint32_t(random()), uint32_t(random())};
      const auto* own = reinterpret_cast<const uint8_t*>(block.data());
      if (!std::ranges::all_of(read({own, 1, traits.block, format, grid.data()}, 0),
                               [](float x) { return std::abs(x) < 1e4; }))
        continue;
      bytes.insert(bytes.end(), own, own + traits.bytes);
      values.resize(values.size() + traits.block);
    }
    bytes.shrink_to_fit();  // so that a sanitizer sees the CPU read past the end
    matrix = {bytes.data(), rows, columns, format, grid.data()};
    std::vector<uint4> aligned(ceil_div(bytes.size(), sizeof(uint4)));  // as a GPU's memory is
    const auto* copy = static_cast<const uint8_t*>(std::memcpy(aligned.data(), bytes.data(), bytes.size()));
    for (int row = 0; row < rows; ++row) {
      std::ranges::copy(read({copy, rows, columns, format, grid.data()}, row), &values[row * columns]);
    }
  }

  std::vector<uint32_t> grid = std::vector<uint32_t>(4096);
  std::vector<uint8_t> bytes;
  std::vector<float> values;
  Matrix matrix;
};

// Calls body(a RandomMatrix) for each instruction set and each of ggml's formats that a GPU keeps as it is.
template <class Body>
void for_matrices(int rows, int least_columns, Body body) {
  for (int place = 0; place < std::ssize(WeightFormats::kTraits); ++place) {
    const WeightTraits& traits = WeightFormats::kTraits[place];
    decltype(&read_row<weights::Q4_K>) read = nullptr;
    WeightFormats::visit(WeightFormat{place}, [&]<class F>(F) {
      if constexpr (cuda::kIsStaged<F>) read = read_row<F>;
    });
    if (!read) continue;
    const RandomMatrix random(WeightFormat{place}, rows, round_up(least_columns, traits.block), read);
    for (const std::string& isa : available_isas()) {  // the last is the one in use
      SCOPED_TRACE(std::string(traits.name) + " with " + isa);
      use_isa(isa);
      body(random);
    }
  }
}

TEST(Weights, BothDevicesDecodeTheSameValues) {
  for_matrices(9, 352, [](const RandomMatrix& random) {
    std::vector<float> values(random.values.size());
    SerialTeam team;
    unpack(team, random.matrix, values.data());
    EXPECT_EQ(values, random.values);
  });
}

TEST(Weights, ProductsEqualDoublePrecisionAndThoseOfALoneToken) {
  constexpr int kRows = 19, kTokens = 5;
  for_matrices(kRows, 288, [](const RandomMatrix& random) {
    const int columns = random.matrix.columns;
    std::vector<float> x(kTokens * columns), out(kTokens * kRows), alone(kRows);
    // Each 16 columns have whole numbers up to 127, times a power of two, which rounding leaves as they are.
    for (size_t i = 0; i < x.size(); ++i) x[i] = std::ldexp(i % 16 == 5 ? -127 : int(i * 89 % 255) - 127, i / 16 % 3);
    SerialTeam team;
    multiply(team, random.matrix, x.data(), kTokens, out.data());
    for (int t = 0; t < kTokens; ++t) {
      multiply(team, random.matrix, &x[t * columns], 1, alone.data());
      for (int r = 0; r < kRows; ++r) {
        double sum = 0, size = 0;
        for (int c = 0; c < columns; ++c) {
          const double term = double{x[t * columns + c]} * random.values[r * columns + c];
          sum += term, size += std::abs(term);
        }
        ASSERT_NEAR(out[t * kRows + r], sum, 1e-6 * size);
        ASSERT_EQ(out[t * kRows + r], alone[r]);
      }
    }
  });
}

}  // namespace
}  // namespace skv
