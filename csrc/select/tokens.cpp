#include "select/tokens.h"

#include <algorithm>

#include "store/head_rows.h"

namespace skv {
namespace {

constexpr int kMinPerItem = 256;

int parts_of(const std::vector<int32_t>& candidates) {
  return static_cast<int>(std::clamp<int64_t>(std::ssize(candidates) / kMinPerItem, 1, 8));
}

// Part `parts`, one past the last, is empty.
std::span<const int32_t> part_of(const std::vector<int32_t>& candidates, int part, int parts) {
  const auto edge = [&](int i) { return candidates.begin() + std::ssize(candidates) * std::min(i, parts) / parts; };
  return {edge(part), edge(part + 1)};
}

void append(std::vector<int32_t>& positions, int begin, int end) {
  for (int position = begin; position < end; ++position) positions.push_back(position);
}

}  // namespace

TokenSelector::TokenSelector(const Layout& layout, const SelectorOptions& options)
    : Selector(layout, options),
      candidates_(rankings()),
      heads_(layout.kv_heads),
      weights_(rankings()),
      halves_(2 * rankings()),
      segments_(rankings()) {}

void TokenSelector::nominate(Team&, const SelectorInput& input) {
  for (std::vector<int32_t>& positions : candidates_) {
    positions.clear();
    for (const Run& run : input.eligible) append(positions, run.begin, run.end);
  }
}

// Scores the candidates with their stored keys. The split into work items does not depend on the number of threads, so
// that neither do the weights' last bits, nor the choice.
void TokenSelector::rescore(Team& team, const SelectorInput& input) {
  const int group = layout_.group();
  always_.clear();
  const int length = input.sequence.layers[input.layer].length;
  append(always_, 0, std::min(input.range.sink_end, kSinkTokens));
  append(always_, std::max(input.range.window_begin, length - kTile), length);
  const int parts = parts_of(candidates_[0]);
  items_ = parts + 1;
  for (int head = 0; head < layout_.kv_heads; ++head) {
    heads_[head].stride = std::ssize(candidates_[head / heads_per_ranking()]) + std::ssize(always_);
    heads_[head].scores.resize(group * heads_[head].stride);
    heads_[head].lse.resize(group * items_);
  }
  team.for_each(layout_.kv_heads * items_, [&](int i) {
    const int head = i / items_, item = i % items_;
    const std::vector<int32_t>& candidates = candidates_[head / heads_per_ranking()];
    const std::span<const int32_t> part = part_of(candidates, item, parts), positions = item < parts ? part : always_;
    const int64_t first = part.data() - candidates.data();
    Head& scored = heads_[head];
    HeadRows(input.sequence, input.layer, head, input.query)
        .score(positions, scored.scores.data() + first, scored.stride);
    for (int g = 0; g < group; ++g) {
      scored.lse[g * items_ + item] =
          kernels().log_sum_exp(scored.scores.data() + g * scored.stride + first, nullptr, std::ssize(positions));
    }
  });
}

void TokenSelector::weigh(int ranking, int64_t scope_size) {
  std::vector<float>& weights = weights_[ranking];
  weights.assign(candidates_[ranking].size(), 0);
  for (int head = ranking * heads_per_ranking(); head < (ranking + 1) * heads_per_ranking(); ++head) {
    const Head& scored = heads_[head];
    for (int g = 0; g < layout_.group(); ++g) {
      const float lse = kernels().log_sum_exp(&scored.lse[g * items_], nullptr, items_);
      kernels().add_weights(scored.scores.data() + g * scored.stride, std::ssize(weights), lse, weights.data());
    }
  }
  segments_[ranking].load(weights, scope_size);
}

// Lists the sampled tokens that are not in the top-k.
void TokenSelector::find_sample(int ranking, const Remainder& remainder) {
  const std::span<const int32_t> winners = segments_[ranking].winners(), candidates = candidates_[ranking];
  const std::span halves(&halves_[2 * ranking], 2);
  for (SampleHalf& half : halves) {
    for (std::vector<int32_t>* list : {&half.tokens, &half.indices}) list->clear(), list->reserve(remainder.count);
  }
  auto winner = winners.begin();
  for (int stratum = 0, index = 0; stratum < remainder.count; ++stratum) {
    const int token = remainder.token(stratum);
    while (index + 1 < std::ssize(candidates) && candidates[index] < token) ++index;
    while (winner != winners.end() && *winner < index) ++winner;
    if (candidates[index] != token || (winner != winners.end() && *winner == index)) continue;
    halves[stratum % 2].tokens.push_back(token);
    halves[stratum % 2].indices.push_back(index);
  }
}

void TokenSelector::choose(Team& team, const SelectorInput& input, Picks& picks, std::vector<Selection>& selections) {
  nominate(team, input);
  rescore(team, input);
  int64_t total = 0;
  const int scopes = input.range.has_budget ? 1 : rankings();
  for (int ranking = 0; ranking < rankings() / scopes; ++ranking) total += std::ssize(candidates_[ranking]);
  team.for_each(rankings(), [&](int ranking) { weigh(ranking, total); });
  const int64_t heaviest = input.range.tokens - input.remainder.count;
  top_k_.run(team, segments_, scopes, heaviest * rankings() / scopes, [&](int ranking) {
    const std::span<const int32_t> indices = segments_[ranking].winners();
    const int32_t* candidates = candidates_[ranking].data();
    find_sample(ranking, input.remainder);
    const SampleHalf* halves = &halves_[2 * ranking];
    const int left = halves[0].tokens.size() + halves[1].tokens.size();
    for (int head = ranking * heads_per_ranking(); head < (ranking + 1) * heads_per_ranking(); ++head) {
      selections[head].picked.indices = indices;
      selections[head].scores = heads_[head].scores.data();
      selections[head].score_stride = heads_[head].stride;
      selections[head].sample_weight = input.remainder.weight_beside(indices.size(), left);
      selections[head].repeats = input.remainder.count - left;
      for (int i = 0; i < 2; ++i) selections[head].sample[i] = {halves[i].tokens, halves[i].indices};
      picks.per_head[head].resize(indices.size());
      std::ranges::transform(indices, picks.per_head[head].begin(), [=](int index) { return candidates[index]; });
    }
  });
}

}  // namespace skv
