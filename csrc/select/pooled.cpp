#include "select/pooled.h"

#include <algorithm>

#include "base/extend_params.h"

namespace skv {

PooledSelector::PooledSelector(const Layout& layout, bool shared)
    : members_(shared ? layout.kv_heads : 1),
      scan_(layout, members_),
      rankings_(layout.kv_heads / members_),
      segments_(rankings_.size()) {}

void PooledSelector::pool(Team& team, const Sequence& sequence, int layer, const Query& query) {
  constexpr int kTilesPerItem = SketchScan::kTilesPerItem;
  const int rankings = static_cast<int>(rankings_.size()), tiles = static_cast<int>(scan_.tiles().size());
  const int items = scan_.items(), width = scan_.width();
  for (Ranking& ranking : rankings_) ranking.weights.resize(int64_t{tiles} * width);
  for (int token = 0; token < query.tokens(); token += kPassTokens) {
    scan_.scan(team, sequence, layer, query, token, std::min(kPassTokens, query.tokens() - token));
    team.for_each(rankings, [&](int ranking) { scan_.normalize(ranking); });
    team.for_each(rankings * items, [&](int i) {
      const int ranking = i / items, first = i % items * kTilesPerItem;
      float* out = &rankings_[ranking].weights[int64_t{first} * width];
      scan_.weigh(ranking, first, std::min(kTilesPerItem, tiles - first), token > 0, out);
    });
  }
  team.for_each(rankings, [&](int ranking) {
    std::vector<float>& weights = rankings_[ranking].weights;
    scan_.mask(0, tiles, weights.data());
    segments_[ranking].load(weights, std::ssize(weights));
  });
}

void PooledSelector::choose(Team& team, const Sequence& sequence, int layer, const Query& query, Run eligible,
                            int wanted, const Remainder& remainder, std::vector<Selection>& selections) {
  scan_.list_tiles(sequence, {&eligible, 1}, sequence.layout().tile_end(eligible.end - 1));
  pool(team, sequence, layer, query);
  top_k_.run(team, segments_, static_cast<int>(rankings_.size()), wanted - remainder.count, [&](int ranking) {
    Ranking& own = rankings_[ranking];
    own.picked.clear();
    for (const int index : segments_[ranking].winners()) {
      own.picked.push_back(scan_.tiles()[index / scan_.width()].position + index % scan_.width());
    }
    for (std::vector<int32_t>& half : own.sample) half.clear();
    for (int stratum = 0; stratum < remainder.count; ++stratum) {
      const int token = remainder.token(stratum);
      if (token < eligible.end && !std::ranges::binary_search(own.picked, token)) {
        own.sample[stratum % 2].push_back(token);
      }
    }
    for (Selection& selection : std::span(selections).subspan(ranking * members_, members_)) {
      selection.picked.tokens = own.picked;
      for (int i = 0; i < 2; ++i) selection.sample[i].tokens = own.sample[i];
      selection.sample_weight = remainder.weight;
    }
  });
}

}  // namespace skv
