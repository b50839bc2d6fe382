// A step's queries, made ready for a layout's rows.
#pragma once

#include <vector>

#include "base/layout.h"
#include "store/tensor_io.h"

namespace skv {

// Holds queries scaled and padded, and with the key transform, also rotated. They lie as [kv_heads][tokens][heads that
// share one], so that several tokens' queries are one wide group to the kernels.
class Query {
 public:
  // `q` is [tokens, q_heads, head_dim].
  void load(const Layout& layout, const View& q, float scale, float softcap) {
    const int heads = layout.group();
    dim_ = layout.dim();
    softcap_ = softcap;
    tokens_ = static_cast<int>(q.shape[0]);
    group_ = tokens_ * heads;
    plain_.resize(layout.kv_heads * group_ * dim_);
    for (int i = 0; i < layout.kv_heads * group_; ++i) {
      load_row(q[i % group_ / heads][i / group_ * heads + i % heads], &plain_[i * dim_]);
    }
    for (float& x : plain_) x *= scale;
    if (!layout.transform) return;
    rotated_ = plain_;
    for (int i = 0; i < layout.kv_heads * group_; ++i) kernels().rotate(&rotated_[i * dim_], dim_);
  }

  int tokens() const { return tokens_; }
  int group() const { return group_; }  // queries per KV head

  Queries plain(int first, int heads) const { return {&plain_[first * dim_], heads, softcap_}; }
  Queries rotated(int first, int heads) const { return {&rotated_[first * dim_], heads, softcap_}; }

 private:
  std::vector<float> plain_, rotated_;
  int dim_ = 0, tokens_ = 0, group_ = 0;
  float softcap_ = 0;
};

}  // namespace skv
