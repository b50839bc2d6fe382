#include "store/importance.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "store/tensor_io.h"

namespace skv {

Importance::Importance(const Layout& layout, int anchor_num)
    : layout_(layout), anchor_num_(anchor_num), layers_(layout.layers) {}

void Importance::add(Team& team, int layer, const std::vector<int32_t>& keys, const View& scores) {
  const int heads = layout_.q_heads, block_len = layout_.block_len;
  std::vector<Block*> blocks;
  for (int32_t key : keys) blocks.push_back(&layers_[layer][key]);
  team.for_each(static_cast<int>(blocks.size()), [&](int i) {
    std::vector<float>& totals = blocks[i]->totals;
    totals.resize(block_len * heads);
    const int tokens = static_cast<int>(std::min<int64_t>(block_len, scores.shape[0] - int64_t{i} * block_len));
    float row[kMaxDim];
    for (int token = 0; token < tokens; ++token) {
      for (int first = 0; first < heads; first += kMaxDim) {
        const int count = std::min(kMaxDim, heads - first);
        load_row(scores[i * block_len + token].slice(first, first + count), row);
        for (int h = 0; h < count; ++h) totals[token * heads + first + h] += row[h];
      }
    }
    choose_anchors(*blocks[i], tokens);
  });
}

void Importance::choose_anchors(Block& block, int tokens) const {
  const int heads = layout_.q_heads, chosen = std::min(anchor_num_, tokens);
  std::vector<uint16_t> order(tokens);
  block.anchors.resize(heads * anchor_num_);
  for (int head = 0; head < heads; ++head) {
    const auto total = [&](int token) { return std::fmax(block.totals[token * heads + head], -INFINITY); };
    std::iota(order.begin(), order.end(), 0);
    std::partial_sort(order.begin(), order.begin() + chosen, order.end(),
                      [&](int a, int b) { return total(a) != total(b) ? total(a) > total(b) : a < b; });
    for (int i = 0; i < anchor_num_; ++i) block.anchors[head * anchor_num_ + i] = order[i % chosen];
  }
}

void Importance::clear(int layer, int key) {
  if (const auto found = layers_[layer].find(key); found != layers_[layer].end()) {
    found->second.totals = std::vector<float>();
  }
}

void Importance::forget(int layer, int key, int token) {
  const auto found = layers_[layer].find(key);
  if (found == layers_[layer].end()) return;
  if (token == 0) {
    layers_[layer].erase(found);
  } else if (std::vector<float>& totals = found->second.totals; !totals.empty()) {
    std::fill(totals.begin() + token * layout_.q_heads, totals.end(), 0.f);
  }
}

const uint16_t* Importance::anchors(int layer, int key) const {
  const auto found = layers_[layer].find(key);
  return found == layers_[layer].end() || found->second.anchors.empty() ? nullptr : found->second.anchors.data();
}

const float* Importance::totals(int layer, int key) const {
  const auto found = layers_[layer].find(key);
  return found == layers_[layer].end() || found->second.totals.empty() ? nullptr : found->second.totals.data();
}

int64_t Importance::bytes() const {
  int64_t total = 0;
  for (const auto& layer : layers_) {
    for (const auto& [key, block] : layer) total += 4 * block.totals.size() + 2 * block.anchors.size();
  }
  return total;
}

}  // namespace skv
