// Plain structs that both modules take from Python, as tuples in the order of their fields.
#pragma once

#include <tuple>

#include "base/layout.h"
#include "base/reach.h"

namespace skv {

using LayoutTuple = std::tuple<int, int, int, int, int, int, int, bool>;
using ReachTuple = std::tuple<int, int, int, int, int, int, int, bool>;

inline Layout to_layout(const LayoutTuple& fields) {
  const auto [layers, kv_heads, q_heads, head_dim, block_len, k_format, v_format, transform] = fields;
  return {layers, kv_heads, q_heads, head_dim, block_len, Format{k_format}, Format{v_format}, transform};
}

inline Reach to_reach(const ReachTuple& fields) {
  return std::apply([](auto... field) { return Reach{field...}; }, fields);
}

}  // namespace skv
