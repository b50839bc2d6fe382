#include "attention/attender.h"

#include <algorithm>
#include <cmath>

#include "base/remainder.h"
#include "store/head_rows.h"

namespace skv {
namespace {

constexpr int kMaxPositions = HeadRows::kMaxPositions;
constexpr int64_t kMinPerItem = 128;

void attend_runs(const HeadRows& rows, std::span<const Run> runs, int64_t skip, int64_t count,
                 const SoftmaxState& state) {
  int32_t positions[kMaxPositions];
  size_t filled = 0;
  for (auto run = runs.begin(); count > 0; ++run) {
    const int64_t skipped = std::min<int64_t>(skip, run->end - run->begin);
    skip -= skipped;
    for (int32_t position = run->begin + static_cast<int32_t>(skipped); position < run->end && count > 0;) {
      const int64_t take =
          std::min<int64_t>({run->end - position, count, static_cast<int64_t>(kMaxPositions - filled)});
      for (int64_t i = 0; i < take; ++i) positions[filled++] = position++;
      if ((count -= take) > 0 && filled < kMaxPositions) continue;
      rows.attend({positions, filled}, nullptr, state);
      filled = 0;
    }
  }
}

void attend_tokens(const HeadRows& rows, const Selection& selection, Scored some, int group, int64_t first, int64_t end,
                   const SoftmaxState& state) {
  thread_local std::vector<float> scratch;
  scratch.resize(group * kMaxPositions);
  float* scores = selection.scores ? scratch.data() : nullptr;
  for (; first < end; first += kMaxPositions) {
    const int64_t count = std::min<int64_t>(kMaxPositions, end - first);
    for (int g = 0; scores && g < group; ++g) {
      const float* source = selection.scores + g * selection.score_stride;
      for (int i = 0; i < count; ++i) scores[g * count + i] = source[some.indices[first + i]];
    }
    rows.attend(some.tokens.subspan(first, count), scores, state);
  }
}

float factor_of(float weight, const float (&sums)[3][kMaxDim], const float (&totals)[3], int channels) {
  const float shares[2] = {totals[0] / totals[2], totals[1] / totals[2]};
  float a_dot_b = 0, joint_squared = 0;
  for (int c = 0; c < channels; ++c) {
    const float a = sums[0][c] - shares[0] * sums[2][c], b = sums[1][c] - shares[1] * sums[2][c];
    a_dot_b += a * b, joint_squared += (a + b) * (a + b);
  }
  return sample_factor(weight, shares[0] + shares[1], a_dot_b, joint_squared);
}

}  // namespace

Attender::Attender(const Layout& layout)
    : layout_(layout), first_item_(layout.kv_heads + 1), unfinished_(layout.kv_heads) {}

// Each thread's share is cut into ever smaller items, so that those who finish early can even out the end. Larger
// first items would save merging, but the whole step waits for a slow thread that holds one.
int64_t Attender::item_rows(int64_t left) {
  return round_up(std::clamp<int64_t>(left / 2, kMinPerItem, 2 * kMaxPositions), kChunk);
}

void Attender::split(const std::vector<Selection>& selections, int threads) {
  int64_t total = 0, done = 0;
  for (const Selection& selection : selections) total += selection.size();
  const int64_t share = ceil_div(total, threads);
  items_.clear();
  for (int head = 0; head < layout_.kv_heads; ++head) {
    const Selection& selection = selections[head];
    const Scored* const parts[] = {&selection.picked, &selection.sample[0], &selection.sample[1], nullptr};
    for (const Scored* part : parts) {
      const int64_t count = part ? std::ssize(part->tokens) : selection.run_tokens();
      for (int64_t first = 0, size; first < count; first += size, done += size) {
        size = item_rows(share - done % share);
        if (first + size + kMinPerItem / 2 > count) size = count - first;
        items_.push_back({head, part, first, size});
      }
    }
    first_item_[head + 1] = static_cast<int>(items_.size());
    unfinished_[head].store(first_item_[head + 1] - first_item_[head], std::memory_order_relaxed);
  }
  states_.resize(items_.size() * state_floats());
}

SoftmaxState Attender::state_of(int item) {
  float* weighted = &states_[item * state_floats()];
  float* peak = weighted + group_ * layout_.dim();
  return {weighted, peak, peak + group_};
}

void Attender::merge(int head, const Selection& selection, bool same_factors, const View& out) {
  const int dim = layout_.dim(), first = first_item_[head], end = first_item_[head + 1];
  for (int g = 0, query = head * group_; g < group_; ++g, ++query) {
    float peak = -INFINITY, totals[3] = {}, sums[3][kMaxDim];  // the sample's halves, then all else
    for (float* sum : sums) std::fill_n(sum, dim, 0.f);
    for (int item = first; item < end; ++item) peak = std::max(peak, state_of(item).peak[g]);
    for (int item = first; item < end; ++item) {
      const SoftmaxState state = state_of(item);
      const float factor = std::exp(state.peak[g] - peak);
      const Scored* part = items_[item].part;
      const int to = part == &selection.sample[0] ? 0 : part == &selection.sample[1] ? 1 : 2;
      totals[to] += factor * state.total[g];
      for (int c = 0; c < dim; ++c) sums[to][c] += factor * state.weighted[g * dim + c];
    }
    float *sum = sums[2], total = totals[2];
    const float sampled = totals[0] + totals[1];
    plain_lse_[query] = peak + std::log(total + sampled);
    if (!same_factors)
      factors_[query] = sampled > 0 ? factor_of(selection.sample_weight, sums, totals, layout_.head_dim) : 1;
    for (int c = 0; sampled > 0 && c < dim; ++c) sum[c] += factors_[query] * (sums[0][c] + sums[1][c]);
    total += factors_[query] * sampled;
    for (int c = 0; first < end && c < dim; ++c) sum[c] /= total;
    lse_[query] = peak + std::log(total);
    if (out) store_row(sum, out[query]);
  }
}

void Attender::attend(Team& team, const Sequence& sequence, int layer, const Query& query,
                      const std::vector<Selection>& selections, const View& out, bool same_factors) {
  for (std::vector<float>* each : {&lse_, &plain_lse_, &factors_}) each->resize(layout_.q_heads);
  split(selections, team.size());
  for (int head = 0; head < layout_.kv_heads; ++head) {
    if (first_item_[head] == first_item_[head + 1]) merge(head, selections[head], false, out);
  }
  team.for_each(static_cast<int>(items_.size()), [&](int i) {
    const Item& item = items_[i];
    const SoftmaxState state = state_of(i);
    std::fill_n(state.weighted, state_floats(), 0.f);
    std::fill_n(state.peak, group_, -INFINITY);
    const HeadRows rows(sequence, layer, item.head, query);
    const Selection& selection = selections[item.head];
    if (item.part) {
      attend_tokens(rows, selection, *item.part, group_, item.first, item.first + item.count, state);
    } else {
      attend_runs(rows, selection.runs, item.first, item.count, state);
    }
    if (unfinished_[item.head].fetch_sub(1, std::memory_order_acq_rel) == 1) {
      merge(item.head, selection, same_factors, out);
    }
  });
}

}  // namespace skv
