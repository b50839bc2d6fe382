// A sample that stands in for the tokens that are not chosen.
//
// Some heads spread their attention so wide that the heaviest tokens hold only half of it. Leaving out the rest
// biases their output, and that is most of top-k's error. So a part of the budget goes to one token from each of
// many equal strata, and those that are not among the heaviest are weighted by their strata's size.
//
// Where a head's remainder is uneven, such a sample adds more noise than it takes bias away. So it counts only as
// far as its two halves, the even strata and the odd, agree on where the output should move.
#pragma once

#include "base/selection_params.h"

namespace skv {

// A smaller sample measured worse than none. Only a range's extra places take it past the second size.
constexpr int kMinSample = 32, kUsualSample = 256;

// A stratified sample of the tokens between sink and window: one token from each of `count` equal strata.
struct Remainder {
  int begin = 0, step = 1, count = 0;  // the strata
  float weight = 1;                    // tokens per stratum

  // A stratum's token, or -1 past the last. Offsets follow the golden ratio, so that they do not keep step with a
  // table's rows. They last as long as `step` does, which keeps the rows hot.
  SKV_METHOD int token(int stratum) const {
    if (stratum >= count) return -1;
    return begin + stratum * step + static_cast<int>(uint64_t{(stratum + 1u) * 0x9e3779b9u} * step >> 32);
  }

  SKV_METHOD int stratum(int position) const {
    return position < begin ? 0 : static_cast<uint32_t>(position - begin) / static_cast<uint32_t>(step);
  }
  SKV_METHOD bool holds(int position) const { return token(stratum(position)) == position; }

  // What each of the `left` sampled tokens stands for, once `kept` tokens have been chosen as the heaviest. Where the
  // sketch ranks poorly, sampled tokens are chosen far more often than their strata's others, which would then count
  // for nothing. A sample of the usual size is too small to tell that from chance.
  SKV_METHOD float weight_beside(int kept, int left) const {
    return count > kUsualSample && left > 0 ? (weight * count - kept) / left : weight;
  }
};

// How many times a sampled token counts. Each half of the sample pulls the output by a vector, a or b, and
// 4 a.b / |a + b|^2 estimates the share of their joint pull that is not noise. The output goes that share of the way
// to where the full weight would take it. `mass` is the sample's, with each token counted once, over all the others'.
SKV_SHARED float sample_factor(float weight, float mass, float a_dot_b, float joint_squared) {
  const float estimate = 4 * a_dot_b / joint_squared, share = estimate > 1 ? 1 : estimate > 0 ? estimate : 0;
  const float factor = share * weight / (1 + (1 - share) * weight * mass);
  return factor > 1 ? factor : 1;
}

constexpr int kTokensPerSample = 4;
// Where a budget covers much of the context, the heaviest tokens leave little to sample, and get the extra places.
constexpr int kTokensPerExtra = 32;

SKV_SHARED Remainder remainder_of(const SelectionParams& params, const AttendRange& range) {
  const int share = (range.tokens - range.extra) / kTokensPerSample, eligible = range.window_begin - range.sink_end;
  if (!params.sampled || !range.has_budget || share < kMinSample || eligible <= range.tokens) return {};
  int count = share < kUsualSample ? share : kUsualSample;
  if (range.extra > 0) {  // rounded so that the strata reach the window, or thousands of tokens could be in none
    count += std::min(range.extra, eligible / kTokensPerExtra);
    count = eligible / static_cast<int>(ceil_div(eligible, count));
  }
  return {range.sink_end, eligible / count, count, static_cast<float>(eligible) / count};
}

}  // namespace skv
