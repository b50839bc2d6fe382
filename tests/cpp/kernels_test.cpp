#include "kernels/kernels.h"

#include <gtest/gtest.h>

#include <cmath>
#include <numeric>
#include <random>

#include "base/errors.h"
#include "base/sketch_layout.h"
#include "kernels/dispatch.h"

namespace skv {
namespace {

constexpr Format kFormats[] = {Format::FP16, Format::BF16, Format::FP32, Format::Q8_0, Format::Q4_0};

// Runs a test with each instruction set.
class Isa : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override { use_isa(GetParam()); }
  void TearDown() override { use_isa(available_isas().back()); }

  std::vector<float> normal(int count) {
    std::vector<float> values(count);
    for (float& x : values) x = std::normal_distribution<float>()(random_);
    return values;
  }

 private:
  std::mt19937 random_{1};
};

TEST_P(Isa, EveryFiniteHalfSurvivesARoundTrip) {
  for (uint32_t first = 0; first < 65536; first += 16) {
    uint16_t halves[16], again[16];
    float values[16];
    for (int i = 0; i < 16; ++i) halves[i] = first + i;
    kernels().decode(Format::FP16, reinterpret_cast<uint8_t*>(halves), 16, values);
    kernels().encode(Format::FP16, values, 16, reinterpret_cast<uint8_t*>(again));
    for (int i = 0; i < 16; ++i) {
      const int exponent = halves[i] >> 10 & 31, mantissa = halves[i] & 1023;
      ASSERT_EQ(std::isfinite(values[i]), exponent < 31);
      if (exponent == 31) continue;
      ASSERT_EQ(std::abs(values[i]), std::ldexp(mantissa + (exponent ? 1024 : 0), std::max(exponent, 1) - 25));
      ASSERT_EQ(again[i], halves[i]);
    }
  }
}

TEST_P(Isa, RotationSpreadsOneChannelEvenlyAndUndoesItself) {
  for (const int dim : {16, 80, 96, 256}) {
    std::vector<float> spike(dim), x = normal(dim), y = x;
    spike[3] = 1;
    kernels().rotate(spike.data(), dim);
    const int span = dim & -dim;
    for (int c = 0; c < dim; ++c) EXPECT_NEAR(std::abs(spike[c]), c < span ? 1 / std::sqrt(span) : 0, 1e-6);
    for (int turn = 0; turn < 2; ++turn) kernels().rotate(y.data(), dim);
    for (int c = 0; c < dim; ++c) EXPECT_NEAR(x[c], y[c], 1e-5);
  }
}

TEST_P(Isa, AttentionEqualsDoublePrecision) {
  for (const Format format : kFormats) {
    for (const auto& [dim, heads, count, softcap] : {std::tuple{128, 4, 333, 0.f},
                                                     {80, 7, 33, 3.f},
                                                     {32, 1, 1, 0.f},
                                                     {256, 2, 64, 50.f},
                                                     {96, 19, 100, 0.f},
                                                     {128, 8, 257, 0.f}}) {
      // Integer and AMX products round queries and weights to 16 bits.
      const double error = is_quantized(format) || (GetParam() == "amx" && format == Format::BF16) ? 3e-4 : 1e-5;
      const int bytes = row_bytes(format, dim);
      std::vector<float> q = normal(heads * dim), values = normal(2 * count * dim);
      for (float& x : q) x /= 4;
      std::vector<uint8_t> stored(2 * count * bytes);
      for (int i = 0; i < 2 * count; ++i) {
        kernels().encode(format, &values[i * dim], dim, &stored[i * bytes]);
        kernels().decode(format, &stored[i * bytes], dim, &values[i * dim]);
      }
      std::vector<const uint8_t*> rows(count + kRowPadding, stored.data());
      for (int i = 0; i < count; ++i) rows[i] = &stored[2 * i * bytes];
      std::vector<float> weighted(heads * dim), peak(heads, -INFINITY), total(heads);
      kernels().attend({rows.data(), count, dim, format, format, bytes}, {q.data(), heads, softcap},
                       {weighted.data(), peak.data(), total.data()});
      for (int g = 0; g < heads; ++g) {
        std::vector<double> out(dim);
        double sum = 0;
        for (int i = 0; i < count; ++i) {
          double score = 0;
          for (int c = 0; c < dim; ++c) score += double{q[g * dim + c]} * values[2 * i * dim + c];
          const double weight = std::exp(softcap ? softcap * std::tanh(score / softcap) : score);
          sum += weight;
          for (int c = 0; c < dim; ++c) out[c] += weight * values[(2 * i + 1) * dim + c];
        }
        EXPECT_NEAR(peak[g] + std::log(total[g]), std::log(sum), error);
        for (int c = 0; c < dim; ++c) ASSERT_NEAR(weighted[g * dim + c] / total[g], out[c] / sum, error);
      }
    }
  }
}

// The largest codes under the largest queries and equal weights: no integer sum may overflow.
TEST_P(Isa, ExtremeRowsDoNotOverflow) {
  constexpr int kDim = 256, kCount = 64;
  for (const Format format : {Format::Q8_0, Format::Q4_0}) {
    for (const float value : {-5e5f, 1e-4f, 0.f}) {
      std::vector<float> x(kDim, value), q(kDim, -1e-3f), weighted(kDim);
      std::vector<uint8_t> row(row_bytes(format, kDim));
      kernels().encode(format, x.data(), kDim, row.data());
      kernels().decode(format, row.data(), kDim, x.data());
      const std::vector<const uint8_t*> rows(kCount + kRowPadding, row.data());
      float peak = -INFINITY, total = 0;
      kernels().attend({rows.data(), kCount, kDim, format, format, 0}, {q.data(), 1, 0},
                       {weighted.data(), &peak, &total});
      EXPECT_NEAR(peak, kDim * q[0] * x[0], std::abs(peak) * 1e-4);
      for (const float sum : weighted) ASSERT_NEAR(sum / total, x[0], std::abs(x[0]) * 1e-4);
    }
  }
}

TEST_P(Isa, AScanRanksAPlantedTokenFirstAndItsWeightsSumToOne) {
  constexpr int kDim = 128, kHeads = 5, kPlanted = 77, kTokens = 100;
  std::vector<uint8_t> tile(sketch_bytes(kDim, kTile));
  for (int slot = 0; slot < kDim / 2; ++slot) tile[sketch_channel_offset(kDim, kTile) + slot] = 2 * slot;
  kernels().encode(Format::BF16, std::vector<float>(kDim / 2, 0.5f).data(), kDim / 2,
                   &tile[sketch_step_offset(kDim, kTile)]);
  for (int i = 0; i < sketch_mean_offset(kDim, kTile); ++i) tile[i] = i / 4 % kTile == kPlanted ? 255 : 0x66;
  const std::vector<float> q(kHeads * kDim, 0.1f);
  const uint8_t* tiles[3] = {tile.data(), tile.data(), tile.data()};
  float peaks[kHeads], totals[kHeads], lse[kHeads], weights[kTile];
  uint32_t levels[2 * kTile];
  kernels().scan({tiles, &kTokens, 1, kDim, kTile}, {q.data(), kHeads, 0}, {peaks, totals, 1, levels});
  for (int g = 0; g < kHeads; ++g) {
    EXPECT_NEAR(peaks[g], 64 * 0.1 * 0.5 * 1.5, 1e-3);
    lse[g] = kernels().log_sum_exp(peaks + g, totals + g, 1);
  }
  kernels().weigh({peaks, totals, 1, levels}, 1, kHeads, kTile, lse, false, weights);
  EXPECT_NEAR(std::accumulate(weights, weights + kTokens, 0.f), kHeads, 1e-3);
  EXPECT_NEAR(std::log(weights[kPlanted] / weights[0]), 4.8, 0.12);
}

INSTANTIATE_TEST_SUITE_P(All, Isa, testing::ValuesIn(available_isas()), [](const auto& info) { return info.param; });

TEST(Dispatch, RefusesAnInstructionSetThatIsMissing) { EXPECT_THROW(use_isa("mmx"), ValueError); }

TEST(Dispatch, FallsBackWhenAmxIsRefused) {
  std::vector<std::string> others = available_isas([] { return true; });
  std::erase(others, "amx");
  EXPECT_EQ(available_isas([] { return false; }), others);
}

// tests/cpp/emulated.sh names what each CPU that it emulates must get.
TEST(Dispatch, OffersWhatTheCpuHas) {
  const char* expected = std::getenv("EXPECTED_ISA");
  EXPECT_EQ(available_isas().front(), "portable");
  if (expected) {
    EXPECT_EQ(available_isas().back(), expected);
    EXPECT_THROW(use_isa("avx512"), ValueError);
  }
}

}  // namespace
}  // namespace skv
