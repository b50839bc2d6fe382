#include "select/tokens.h"

#include <algorithm>

#include "store/head_rows.h"

namespace skv {
namespace {

constexpr int kLeastPerItem = 256;

int parts_of(const std::vector<int32_t>& candidates) {
  return static_cast<int>(std::clamp<int64_t>(std::ssize(candidates) / kLeastPerItem, 1, 8));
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
      entrants_(rankings()) {}

void TokenSelector::nominate(Team&, const Request& request) {
  for (std::vector<int32_t>& positions : candidates_) {
    positions.clear();
    for (const Run& run : request.pool) append(positions, run.begin, run.end);
  }
}

// The split does not depend on the team, so that neither do the weights' last bits, nor the choice.
void TokenSelector::rescore(Team& team, const Request& request) {
  const int group = layout_.group();
  always_.clear();
  const int length = request.sequence.layers[request.layer].length;
  append(always_, 0, std::min(request.extent.sink_end, kSinkTokens));
  append(always_, std::max(request.extent.window_begin, length - kTile), length);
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
    HeadRows(request.sequence, request.layer, head, request.query)
        .score(positions, scored.scores.data() + first, scored.stride);
    for (int g = 0; g < group; ++g) {
      scored.lse[g * items_ + item] =
          kernels().log_sum_exp(scored.scores.data() + g * scored.stride + first, nullptr, std::ssize(positions));
    }
  });
}

void TokenSelector::weigh(int ranking, int64_t rivals) {
  std::vector<float>& weights = weights_[ranking];
  weights.assign(candidates_[ranking].size(), 0);
  for (int head = ranking * heads_per_ranking(); head < (ranking + 1) * heads_per_ranking(); ++head) {
    const Head& scored = heads_[head];
    for (int g = 0; g < layout_.group(); ++g) {
      const float lse = kernels().log_sum_exp(&scored.lse[g * items_], nullptr, items_);
      kernels().add_weights(scored.scores.data() + g * scored.stride, std::ssize(weights), lse, weights.data());
    }
  }
  entrants_[ranking].enter(weights, rivals);
}

// The sampled tokens that did not win.
void TokenSelector::find_sample(int ranking, const Remainder& remainder) {
  const std::span<const int32_t> winners = entrants_[ranking].winners(), candidates = candidates_[ranking];
  const std::span halves(&halves_[2 * ranking], 2);
  for (Half& half : halves) {
    for (std::vector<int32_t>* list : {&half.tokens, &half.slots}) list->clear(), list->reserve(remainder.count);
  }
  auto winner = winners.begin();
  for (int stratum = 0, slot = 0; stratum < remainder.count; ++stratum) {
    const int token = remainder.token(stratum);
    while (slot + 1 < std::ssize(candidates) && candidates[slot] < token) ++slot;
    while (winner != winners.end() && *winner < slot) ++winner;
    if (candidates[slot] != token || (winner != winners.end() && *winner == slot)) continue;
    halves[stratum % 2].tokens.push_back(token);
    halves[stratum % 2].slots.push_back(slot);
  }
}

void TokenSelector::choose(Team& team, const Request& request, Picks& picks, std::vector<Selection>& selections) {
  nominate(team, request);
  rescore(team, request);
  int64_t total = 0;
  const int contests = request.extent.capped ? 1 : rankings();
  for (int ranking = 0; ranking < rankings() / contests; ++ranking) total += std::ssize(candidates_[ranking]);
  team.for_each(rankings(), [&](int ranking) { weigh(ranking, total); });
  const int64_t heaviest = request.extent.tokens - request.remainder.count;
  top_k_.run(team, entrants_, contests, heaviest * rankings() / contests, [&](int ranking) {
    const std::span<const int32_t> slots = entrants_[ranking].winners();
    const int32_t* candidates = candidates_[ranking].data();
    find_sample(ranking, request.remainder);
    for (int head = ranking * heads_per_ranking(); head < (ranking + 1) * heads_per_ranking(); ++head) {
      selections[head].picked.slots = slots;
      selections[head].scores = heads_[head].scores.data();
      selections[head].score_stride = heads_[head].stride;
      selections[head].sample_weight = request.remainder.weight;
      selections[head].repeats = request.remainder.count;
      for (int i = 0; i < 2; ++i) {
        const Half& half = halves_[2 * ranking + i];
        selections[head].sample[i] = {half.tokens, half.slots};
        selections[head].repeats -= std::ssize(half.tokens);
      }
      picks.per_head[head].resize(slots.size());
      std::ranges::transform(slots, picks.per_head[head].begin(), [=](int slot) { return candidates[slot]; });
    }
  });
}

}  // namespace skv
