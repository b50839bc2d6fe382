#include "kernels/kernels.h"

#include <gtest/gtest.h>

#include <cmath>
#include <random>

#include "base/errors.h"
#include "kernels/dispatch.h"

namespace skv {
namespace {

constexpr Format kFormats[] = {Format::FP16, Format::BF16, Format::FP32, Format::Q8_0, Format::Q4_0};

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
    for (const auto& [dim, heads, count, softcap] :
         {std::tuple{128, 4, 333, 0.f}, {80, 7, 33, 3.f}, {32, 1, 1, 0.f}, {256, 2, 64, 50.f}}) {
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
        EXPECT_NEAR(peak[g] + std::log(total[g]), std::log(sum), 1e-5);
        for (int c = 0; c < dim; ++c) ASSERT_NEAR(weighted[g * dim + c] / total[g], out[c] / sum, 1e-5);
      }
    }
  }
}

INSTANTIATE_TEST_SUITE_P(All, Isa, testing::ValuesIn(available_isas()), [](const auto& info) { return info.param; });

TEST(Dispatch, RefusesAnInstructionSetThatIsMissing) { EXPECT_THROW(use_isa("mmx"), ValueError); }

}  // namespace
}  // namespace skv
