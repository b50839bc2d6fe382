#include "model/prefill.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "kernels/kernels.h"
#include "model/aligned.h"

namespace skv {
namespace {

// Queries that share each copy of a block of keys. Their state stays in the second-level cache.
constexpr int kItemQueries = 256;

// Some consecutive queries and their attention so far. They count by token, and then through `group` query heads
// from `head` on, which share a KV head.
class Item {
 public:
  Item(const PrefillArguments& args, int head, int group, int64_t first, int count)
      : args_(args), head_(head), first_(first), count_(count), group_(group) {
    thread_local std::vector<float> memory;
    thread_local std::vector<int32_t> reach;
    const int queries = round_up(count, width_), floats = queries * (2 * padded_ + 2) + 2 * kBlockKeys * stride_;
    q_ = aligned_floats(memory, floats);
    std::fill_n(q_, floats, 0.f);
    weighted_ = q_ + queries * padded_, peak_ = weighted_ + queries * padded_, total_ = peak_ + queries;
    k_ = total_ + queries, v_ = k_ + kBlockKeys * stride_;
    std::fill_n(peak_, queries, std::numeric_limits<float>::lowest());
    reach.resize(2 * queries);
    begin_ = reach.data(), end_ = begin_ + queries;
    for (int i = 0; i < queries; ++i) {
      const int64_t query = first + std::min(i, count - 1), end = args.offset + query / group_ + 1;
      begin_[i] = args.sliding ? std::clamp<int64_t>(end - args.sliding, 0, args.k.tokens) : 0;
      end_[i] = std::clamp<int64_t>(end, 0, args.k.tokens);
      const float* q = args.q.row(query / group_, head + query % group_);
      for (int c = 0; c < args.dim; ++c) q_[lane(i, c)] = q[c] * args.scale;
    }
  }

  void attend() {
    for (int position = begin_[0], end = end_[count_ - 1]; position < end; position += kBlockKeys) {
      const int count = std::min(kBlockKeys, end - position);
      for (int i = 0; i < count; ++i) copy(position + i, i);
      attend({k_, v_, nullptr, count, position, args_.dim, stride_});
    }
  }

  // Returns the number of keys that it took.
  int attend_sample(const int16_t* chances, float gain) {
    int places[kBlockKeys], drawn[kBlockKeys], sum = kCertain / 2, taken = 0;
    float bias[kBlockKeys];
    for (int token = 0; token < args_.k.tokens;) {
      int count = 0;
      for (; token < args_.k.tokens && count < kBlockKeys; ++token) {
        sum += drawn[count] = static_cast<int>(std::min(float{kCertain}, chances[token] * gain));
        places[count] = token, count += sum >= kCertain;
        sum &= kCertain - 1;
      }
      for (int i = 0; i < count; ++i) copy(places[i], i);
      for (int i = 0; i < count; ++i) bias[i] = std::log(float{kCertain} / drawn[i]);
      if (count) attend({k_, v_, bias, count, 0, args_.dim, stride_});
      taken += count;
    }
    return taken;
  }

  void finish() const {
    for (int i = 0; i < count_; ++i) {
      const int64_t row = (first_ + i) / group_ * args_.q.heads + head_ + (first_ + i) % group_;
      const float factor = total_[i] == 0 ? 0 : 1 / total_[i];
      for (int c = 0; c < args_.dim; ++c) args_.out[row * args_.dim + c] = weighted_[lane(i, c)] * factor;
      args_.lse[row] = peak_[i] + std::log(total_[i]);
    }
  }

 private:
  int lane(int query, int channel) const { return (query / width_ * padded_ + channel) * width_ + query % width_; }

  // Rows a power of two apart would evict each other from the first-level cache.
  void copy(int token, int place) {
    std::copy_n(args_.k.row(token, kv_head_), args_.dim, k_ + place * stride_);
    std::copy_n(args_.v.row(token, kv_head_), args_.dim, v_ + place * stride_);
  }

  void attend(const KeyBlock& block) {
    const int end = block.position + block.count;
    for (int i = 0; i < count_; i += width_) {
      const int last = i + width_ - 1;
      if (end <= begin_[i] || block.position >= end_[last]) continue;
      const QueryPanel panel{q_ + i * padded_, weighted_ + i * padded_, peak_ + i, total_ + i, begin_ + i, end_ + i};
      kernels().attend_panel(block, panel, args_.softcap, block.position < begin_[last] || end > end_[i]);
    }
  }

  const PrefillArguments& args_;
  const int head_;
  const int64_t first_;
  const int count_, group_, width_ = kernels().panel_width, kv_head_ = head_ / (args_.q.heads / args_.k.heads);
  const int padded_ = round_up(args_.dim, kPanelRows), stride_ = round_up(padded_, 16) | 16;
  float *q_, *weighted_, *peak_, *total_, *k_, *v_;
  int32_t *begin_, *end_;
};

void attend_samples(Team& team, const PrefillArguments& args) {
  const int size = args.sample.tile_tokens, tiles = ceil_div(args.q.tokens, size);
  team.for_each(args.q.heads * tiles, [&](int i) {
    const int first = i % tiles * size;
    Item item(args, i / tiles, 1, first, std::min(size, args.q.tokens - first));
    const KeySample& sample = args.sample;
    sample.counts[i] = item.attend_sample(sample.chances + int64_t{i} * args.k.tokens, sample.gains[i / tiles]);
    item.finish();
  });
}

}  // namespace

void attend_prefill(Team& team, const PrefillArguments& args) {
  if (args.sample.chances) return attend_samples(team, args);
  const int heads = args.k.heads, group = args.q.heads / heads, width = kernels().panel_width;
  const int64_t queries = int64_t{args.q.tokens} * args.q.heads / heads;
  const int64_t each = std::clamp<int64_t>(round_up(queries * heads / team.size(), width), width, kItemQueries);
  const int items = ceil_div(queries, each) * heads;
  team.for_each(items, [&](int i) {
    const int64_t first = (items - 1 - i) / heads * each;  // the last queries see the most
    Item item(args, i % heads * group, group, first, std::min(each, queries - first));
    item.attend();
    item.finish();
  });
}

}  // namespace skv
