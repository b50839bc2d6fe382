// Products for many tokens, which lie side by side in a panel's lanes.
//
// The other operand is broadcast a value at a time, so it needs no transposing, and a softmax needs no sum over lanes.
#pragma once

#include "kernels/kernels.h"
#include "simd/math.h"

namespace skv::SKV_ISA {

// With kPanelRows, the sums fill the registers: 32 with AVX-512 and NEON, and otherwise 16.
#if SKV_LANES == 16 || defined(__aarch64__)
constexpr int kPanelVecs = 4;
#else
constexpr int kPanelVecs = 2;
#endif
constexpr int kPanelWidth = kPanelVecs * kLanes, kPanelSums = kPanelRows * kPanelVecs;

// sums[r] += a[r * row_step + i * step] * panel[i], over i below `depth`.
SKV_INLINE void add_outer(const float* a, int64_t row_step, int64_t step, const float* panel, int depth,
                          Vec (&sums)[kPanelSums]) {
  for (int i = 0; i < depth; ++i, a += step, panel += kPanelWidth) {
    Vec lanes[kPanelVecs];
    SKV_UNROLL for (int j = 0; j < kPanelVecs; ++j) lanes[j] = (Vec)pinned(load<Ints>(panel + j * kLanes));
    SKV_UNROLL for (int r = 0; r < kPanelRows; ++r) {
      const Vec own = splat(a[r * row_step]);
      SKV_UNROLL for (int j = 0; j < kPanelVecs; ++j) {
        sums[r * kPanelVecs + j] = fma(own, lanes[j], sums[r * kPanelVecs + j]);
      }
    }
  }
}

// Calls body(index among the sums, vector of the panel).
template <class Body>
SKV_INLINE void for_sums(Body body) {
  SKV_UNROLL for (int r = 0; r < kPanelRows; ++r) {
    SKV_UNROLL for (int j = 0; j < kPanelVecs; ++j) body(r * kPanelVecs + j, j);
  }
}

static void multiply_panel(const float* a, int rows, int depth, const float* panel, float* out) {
  for (int first = 0; first < rows; first += kPanelRows, out += kPanelRows * kPanelWidth) {
    Vec sums[kPanelSums];
    for_sums([&](int i, int) { sums[i] = Vec{}; });
    add_outer(a + first * depth, depth, 1, panel, depth, sums);
    for_sums([&](int i, int) { store(out + i * kLanes, load(out + i * kLanes) + sums[i]); });
  }
}

static void attend_panel(const KeyBlock& block, const QueryPanel& panel, float softcap, bool masks) {
  alignas(64) float weights[kBlockKeys * kPanelWidth];
  for (int first = 0; first < block.count; first += kPanelRows) {
    Vec sums[kPanelSums];
    for_sums([&](int i, int) { sums[i] = Vec{}; });
    add_outer(block.k + first * block.stride, block.stride, 1, panel.q, block.dim, sums);
    for_sums([&](int i, int) { store(weights + first * kPanelWidth + i * kLanes, sums[i]); });
  }
  for (int i = 0; (softcap || masks || block.bias) && i < block.count * kPanelVecs; ++i) {
    const int key = i / kPanelVecs, lane = i % kPanelVecs * kLanes;
    Vec score = load(weights + i * kLanes);
    if (softcap) score = tanh(score * (1 / softcap)) * softcap;
    if (block.bias) score += block.bias[key];
    if (masks) {
      const Ints at = Ints{} + (block.position + key);
      score = at >= load<Ints>(panel.begin + lane) && at < load<Ints>(panel.end + lane) ? score : splat(-kInfinity);
    }
    store(weights + i * kLanes, score);
  }

  Vec peak[kPanelVecs], kept[kPanelVecs], total[kPanelVecs];
  SKV_UNROLL for (int j = 0; j < kPanelVecs; ++j) peak[j] = load(panel.peak + j * kLanes);
  for (const float* row = weights; row < weights + block.count * kPanelWidth; row += kPanelWidth) {
    SKV_UNROLL for (int j = 0; j < kPanelVecs; ++j) peak[j] = max(load(row + j * kLanes), peak[j]);
  }
  SKV_UNROLL for (int j = 0; j < kPanelVecs; ++j) {
    kept[j] = exp(load(panel.peak + j * kLanes) - peak[j]), total[j] = Vec{};
    store(panel.peak + j * kLanes, peak[j]);
  }
  for (float* row = weights; row < weights + block.count * kPanelWidth; row += kPanelWidth) {
    SKV_UNROLL for (int j = 0; j < kPanelVecs; ++j) {
      const Vec weight = exp(load(row + j * kLanes) - peak[j]);
      total[j] += weight;
      store(row + j * kLanes, weight);
    }
  }
  SKV_UNROLL for (int j = 0; j < kPanelVecs; ++j) {
    store(panel.total + j * kLanes, fma(load(panel.total + j * kLanes), kept[j], total[j]));
  }

  for (int first = 0; first < block.dim; first += kPanelRows) {
    float* out = panel.weighted + first * kPanelWidth;
    Vec sums[kPanelSums];
    for_sums([&](int i, int) { sums[i] = Vec{}; });
    add_outer(block.v + first, 1, block.stride, weights, block.count, sums);
    for_sums([&](int i, int j) { store(out + i * kLanes, fma(load(out + i * kLanes), kept[j], sums[i])); });
  }
}

static void add_squares(const Terms& terms, const float* panel, float* out) {
  for (int first = 0; first < terms.count; first += kPanelRows) {
    alignas(64) float scores[kPanelRows * kPanelWidth];
    Vec sums[kPanelSums];
    for_sums([&](int i, int) { sums[i] = Vec{}; });
    add_outer(terms.queries + first * terms.dim, terms.dim, 1, panel, terms.dim, sums);
    for_sums([&](int i, int) { store(scores + i * kLanes, sums[i]); });
    for (int row = first; row < lesser(terms.count, first + kPanelRows); ++row) {
      float* own = out + row / terms.per_sum * kPanelWidth;
      SKV_UNROLL for (int j = 0; j < kPanelWidth; j += kLanes) {
        const Vec score = load(scores + (row - first) * kPanelWidth + j) + terms.offsets[row];
        store(own + j, load(own + j) + exp(min(score + score, splat(69.f))));
      }
    }
  }
}

}  // namespace skv::SKV_ISA
