#include "select/top_k.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "kernels/kernels.h"

namespace skv {
namespace {

constexpr int kSampleSize = 1024;

int64_t count_from(std::span<const float> x, float threshold) {
  return kernels().count(x.data(), std::ssize(x), threshold);
}

float next_above(float x) { return std::bit_cast<float>(std::bit_cast<uint32_t>(x) + 1); }

// A threshold in [low, high) that exactly k reach, or failing that, the highest that at least k reach.
// Floats that are not negative order as their bits do.
float bisect(std::span<const float> x, int64_t k, float low, float high) {
  uint32_t reached = std::bit_cast<uint32_t>(low), missed = std::bit_cast<uint32_t>(high);
  while (missed - reached > 1) {
    const uint32_t middle = reached + (missed - reached) / 2;
    const int64_t count = count_from(x, std::bit_cast<float>(middle));
    if (count == k) return std::bit_cast<float>(middle);
    (count > k ? reached : missed) = middle;
  }
  return std::bit_cast<float>(reached);
}

// Grows without shrinking, so that a steady decode loop neither allocates nor clears.
template <class T>
T* grow_to(std::vector<T>& buffer, size_t count) {
  if (buffer.size() < count + kCollectPadding) buffer.resize(count + count / 8 + kCollectPadding);
  return buffer.data();
}

}  // namespace

float reached_by(std::span<const float> weights, int64_t k) { return bisect(weights, k, 0, INFINITY); }

void TopKSegment::load(std::span<const float> weights, int64_t total) {
  weights_ = weights;
  const size_t stride = total / kSampleSize | 1;  // odd, so that it does not keep step with tiles
  sample_.resize(weights.size() / stride);
  for (size_t i = 0; i < sample_.size(); ++i) sample_[i] = weights[i * stride + stride / 2];
}

void TopKSegment::split(float low, float high) {
  float* kept = grow_to(borderline_, weights_.size());
  borderline_count_ = kernels().collect_values(weights_.data(), std::ssize(weights_), low, high, kept, &above_);
}

void TopKSegment::take(float cut) {
  int32_t* indices = grow_to(indices_, weights_.size());
  won_ = kernels().collect(weights_.data(), std::ssize(weights_), cut, indices);
  for (size_t i = won_; surplus_ > 0;) {
    if (weights_[indices[--i]] == cut) indices[i] = -1, --surplus_;
    if (surplus_ == 0) won_ = std::remove(indices + i, indices + won_, -1) - indices;
  }
}

TopK::Bracket TopK::bracket(std::span<TopKSegment> scope, int64_t k) {
  thread_local std::vector<float> sample;
  sample.clear();
  double total = 1;
  for (const TopKSegment& segment : scope) {
    sample.insert(sample.end(), segment.sample_.begin(), segment.sample_.end());
    total += segment.weights_.size();
  }
  const double rank = k * sample.size() / total, margin = 3.5 * std::sqrt(rank * std::max(0.0, 1 - k / total)) + 2;
  const float low = bisect(sample, std::llround(rank + margin), 0, INFINITY);
  return {low, rank < margin + 1 ? INFINITY : next_above(bisect(sample, std::llround(rank - margin), low, INFINITY))};
}

float TopK::cut(std::span<TopKSegment> scope, int64_t k, Bracket bracket) {
  thread_local std::vector<float> borderline;
  borderline.clear();
  int64_t wanted = k;
  for (TopKSegment& segment : scope) {
    borderline.insert(borderline.end(), segment.borderline_.data(),
                      segment.borderline_.data() + segment.borderline_count_);
    wanted -= segment.above_;
    segment.surplus_ = 0;
  }
  const bool too_low =
      wanted < 0 && bracket.high<INFINITY, too_high = wanted> std::ssize(borderline) && bracket.low > 0;
  if (too_low || too_high) {  // the sample misled
    for (TopKSegment& segment : scope) segment.split(0, INFINITY);
    return cut(scope, k, {0, INFINITY});
  }
  if (wanted <= 0) return bracket.high;
  const float threshold = bisect(borderline, wanted, bracket.low, bracket.high);
  int64_t surplus = count_from(borderline, threshold) - wanted;
  for (auto segment = scope.rbegin(); surplus > 0; ++segment) {
    const std::span own(segment->borderline_.data(), segment->borderline_count_);
    surplus -= segment->surplus_ =
        std::min(surplus, count_from(own, threshold) - count_from(own, next_above(threshold)));
  }
  return threshold;
}

}  // namespace skv
