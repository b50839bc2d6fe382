// Where things lie in a block. Each layer keeps its blocks one after another, and a block is
//
//   [kv_heads][block_len] pairs of a key row and a value row
//   [kv_heads][tiles]     float16 key means, only with the key transform
#pragma once

#include "base/format.h"

namespace skv {

// A cache's shape and formats, and the byte offsets that follow from them. python/sparse_kv/core/store.py has its twin.
struct Layout {
  int layers, kv_heads, q_heads, head_dim, block_len;
  Format k_format, v_format;
  bool transform;

  SKV_METHOD int dim() const { return padded_dim(head_dim); }
  SKV_METHOD int group() const { return q_heads / kv_heads; }
  SKV_METHOD int k_bytes() const { return row_bytes(k_format, dim()); }
  SKV_METHOD int pair_bytes() const { return k_bytes() + row_bytes(v_format, dim()); }
  SKV_METHOD int tiles() const { return static_cast<int>(ceil_div(block_len, kTile)); }

  SKV_METHOD int64_t row_offset(int head, int token) const {
    return (int64_t{head} * block_len + token) * pair_bytes();
  }

  SKV_METHOD int64_t mean_offset(int head, int tile) const {
    return row_offset(kv_heads, 0) + (int64_t{head} * tiles() + tile) * 2 * dim();
  }

  SKV_METHOD int64_t block_bytes() const { return round_up(mean_offset(transform ? kv_heads : 0, 0), 64); }

  // The tile that holds a position of the sequence: its bounds, and its index among the sequence's tiles.
  SKV_METHOD int tile_begin(int position) const { return position - position % block_len % kTile; }
  SKV_METHOD int tile_index(int position) const {
    return position / block_len * tiles() + position % block_len / kTile;
  }
  SKV_METHOD int tile_end(int position) const {
    const int begin = tile_begin(position), left = block_len - begin % block_len;
    return begin + (left < kTile ? left : kTile);
  }
  SKV_METHOD int tile_position(int index) const { return index / tiles() * block_len + index % tiles() * kTile; }

  // The largest magnitude that can be stored. With the transform, a centred value can double, a rotation can gather 16
  // times that in one channel, or 23 in the widest heads, and Q4_0's scale is an eighth.
  SKV_METHOD float limit(Format format) const {
    return !transform ? largest_value(format) : dim() < kMaxDim ? 16000.f : 11000.f;
  }
};

}  // namespace skv
