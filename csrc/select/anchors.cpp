#include "select/anchors.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "store/head_rows.h"
#include "store/rows.h"

namespace skv {
namespace {

constexpr int kBlocksPerItem = 256;

}  // namespace

int AnchorSelector::summary_rows() const {
  switch (options_.anchor) {
    case Anchor::QUEST: return 2;
    case Anchor::BLOCK_MEAN:
    case Anchor::BLOCK_MAX: return 1;
    default: return 0;
  }
}

void AnchorSelector::summarize_block(const Sequence& sequence, int layer, int head, int begin, int, int to,
                                     uint8_t* summary) const {
  const int dim = layout_.dim();
  thread_local std::vector<float> keys;
  keys.resize(to * dim);
  read_block_keys(sequence, layer, head, begin, to, keys.data());
  float mean[kMaxDim] = {}, highest[kMaxDim], lowest[kMaxDim];
  std::copy_n(keys.data(), dim, highest);
  std::copy_n(keys.data(), dim, lowest);
  for (const float* key = keys.data(); key < keys.data() + to * dim; key += dim) {
    for (int c = 0; c < dim; ++c) {
      mean[c] += key[c] / static_cast<float>(to);
      highest[c] = std::max(highest[c], key[c]);
      lowest[c] = std::min(lowest[c], key[c]);
    }
  }
  const Format format = summary_format();
  float* rows[] = {options_.anchor == Anchor::BLOCK_MEAN ? mean : highest, lowest};
  for (int i = 0; i < summary_rows(); ++i) {
    for (int c = 0; c < dim; ++c) rows[i][c] = std::clamp(rows[i][c], -largest_value(format), largest_value(format));
    kernels().encode(format, rows[i], dim, summary + i * row_bytes(format, dim));
  }
}

// Quest's bound is max(q, 0) . highest + min(q, 0) . lowest: one product with the two rows end to end.
void AnchorSelector::score_summaries(const SelectorInput& input, int head, std::span<const int32_t> blocks,
                                     float* out) const {
  const int dim = layout_.dim(), group = layout_.group(), count = static_cast<int>(blocks.size());
  const uint8_t* rows[kBlocksPerItem + kRowPadding];
  for (int i = 0; i < count + kRowPadding; ++i) {
    rows[i] = input.sequence.store().summary(input.layer, input.sequence.table()[blocks[std::min(i, count - 1)]], head);
  }
  Queries queries{input.query.plain(head * group, group).q, group, 0};
  if (options_.anchor == Anchor::QUEST) {
    thread_local std::vector<float> split;
    split.resize(2 * group * dim);
    for (int g = 0; g < group; ++g) {
      for (int c = 0; c < dim; ++c) {
        split[2 * g * dim + c] = std::max(queries.q[g * dim + c], 0.f);
        split[(2 * g + 1) * dim + c] = std::min(queries.q[g * dim + c], 0.f);
      }
    }
    queries.q = split.data();
  }
  kernels().score({rows, count, summary_rows() * dim, summary_format()}, queries, out, std::ssize(blocks_));
}

// A block that has had no importance, such as a generated one, falls back on evenly spaced keys.
void AnchorSelector::score_keys(const SelectorInput& input, int head, std::span<const int32_t> blocks,
                                float* out) const {
  const int anchors = options_.anchor_num, group = layout_.group(), block_len = layout_.block_len;
  const bool per_query = options_.anchor == Anchor::DYNAMIC;
  const int total = static_cast<int>(blocks.size()) * anchors;
  thread_local std::vector<int32_t> positions;
  thread_local std::vector<float> scores;
  positions.resize(total);
  scores.resize(group * total);
  const HeadRows rows(input.sequence, input.layer, head, input.query);
  for (int g = 0; g < (per_query ? group : 1); ++g) {
    for (int i = 0; i < std::ssize(blocks); ++i) {
      const uint16_t* chosen =
          per_query ? input.sequence.importance().anchors(input.layer, input.sequence.importance_key(blocks[i]))
                    : nullptr;
      int32_t* mine = &positions[i * anchors];
      for (int a = 0; a < anchors; ++a) {
        mine[a] = blocks[i] * block_len + (chosen ? chosen[(head * group + g) * anchors + a] : a * block_len / anchors);
      }
      std::sort(mine, mine + anchors);
    }
    (per_query ? rows.member(g) : rows).score(positions, &scores[g * total], total);
  }
  for (int g = 0; g < group; ++g) {
    for (int i = 0; i < std::ssize(blocks); ++i) {
      const float* mine = &scores[g * total + i * anchors];
      out[g * blocks_.size() + i] = *std::max_element(mine, mine + anchors);
    }
  }
}

// Heads differ in scale and offset, so each head's scores become log-probabilities before they are compared,
// and a block counts for the head that wants it most. Ties go to the later block.
void AnchorSelector::rank(int ranking, int count, std::vector<int32_t>& chosen) const {
  const int blocks = static_cast<int>(blocks_.size()), heads = heads_per_ranking() * layout_.group();
  thread_local std::vector<float> best;
  best.assign(blocks, -INFINITY);
  for (int head = ranking * heads; head < (ranking + 1) * heads; ++head) {
    const float* scores = &scores_[int64_t{head} * blocks];
    const float lse = kernels().log_sum_exp(scores, nullptr, blocks);
    for (int i = 0; i < blocks; ++i) best[i] = std::max(best[i], scores[i] - lse);  // drops NaN
  }
  chosen.resize(blocks);
  std::iota(chosen.begin(), chosen.end(), 0);
  std::nth_element(chosen.begin(), chosen.begin() + count, chosen.end(),
                   [&best = best](int a, int b) { return best[a] != best[b] ? best[a] > best[b] : a > b; });
  chosen.resize(count);
  std::ranges::sort(chosen);
  for (int32_t& pick : chosen) pick = blocks_[pick] * layout_.block_len;
}

void AnchorSelector::choose(Team& team, const SelectorInput& input, Picks& picks, std::vector<Selection>&) {
  const int block_len = layout_.block_len;
  summarize(team, input.sequence, input.layer, input.eligible.back().end);
  blocks_.clear();
  for (const Run& run : input.eligible) {
    for (int block = run.begin / block_len; block < run.end / block_len; ++block) blocks_.push_back(block);
  }
  const int blocks = static_cast<int>(blocks_.size()), items = static_cast<int>(ceil_div(blocks, kBlocksPerItem));
  scores_.resize(int64_t{layout_.q_heads} * blocks);
  team.for_each(layout_.kv_heads * items, [&](int i) {
    const int head = i / items, first = i % items * kBlocksPerItem;
    const auto some = std::span(blocks_).subspan(first, std::min(kBlocksPerItem, blocks - first));
    float* out = &scores_[int64_t{head} * layout_.group() * blocks + first];
    summary_rows() ? score_summaries(input, head, some, out) : score_keys(input, head, some, out);
  });
  team.for_each(rankings(), [&](int i) { rank(i, input.range.tokens / block_len, picks.per_head[i]); });
  for (int head = rankings(); head < layout_.kv_heads; ++head) picks.per_head[head] = picks.per_head[0];
}

}  // namespace skv
