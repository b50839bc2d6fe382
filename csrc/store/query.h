// A step's queries, made ready for a layout's rows.
#pragma once

#include <vector>

#include "base/layout.h"
#include "store/tensor_io.h"

namespace skv {

// Holds one token's queries scaled and padded, and with the key transform, also rotated.
class Query {
 public:
  // `q` is [q_heads, head_dim].
  void load(const Layout& layout, const View& q, float scale, float softcap) {
    dim_ = layout.dim();
    softcap_ = softcap;
    plain_.resize(layout.q_heads * dim_);
    for (int head = 0; head < layout.q_heads; ++head) load_row(q[head], &plain_[head * dim_]);
    for (float& x : plain_) x *= scale;
    if (!layout.transform) return;
    rotated_ = plain_;
    for (int head = 0; head < layout.q_heads; ++head) kernels().rotate(&rotated_[head * dim_], dim_);
  }

  Queries plain(int first, int heads) const { return {&plain_[first * dim_], heads, softcap_}; }
  Queries rotated(int first, int heads) const { return {&rotated_[first * dim_], heads, softcap_}; }

 private:
  std::vector<float> plain_, rotated_;
  int dim_ = 0;
  float softcap_ = 0;
};

}  // namespace skv
