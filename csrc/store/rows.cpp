#include "store/rows.h"

#include <algorithm>
#include <cmath>

#include "base/errors.h"
#include "store/tensor_io.h"

namespace skv {
namespace {

// Below this many rows, waking other threads takes longer than the work.
constexpr int kSerialRows = 64;

// Calls body(head, from, to) for each head and each tile's share of [begin, end).
template <class Body>
void for_tiles(Team& team, const Layout& layout, int begin, int end, Body body) {
  if (begin == end) return;
  const int first = layout.tile_index(begin), tiles = layout.tile_index(end - 1) - first + 1;
  const auto one_tile = [&](int i) {
    const int position = layout.tile_position(first + i / layout.kv_heads);
    body(i % layout.kv_heads, std::max(begin, position), std::min(end, layout.tile_end(position)));
  };
  if (int64_t{end - begin} * layout.kv_heads > kSerialRows) return team.for_each(tiles * layout.kv_heads, one_tile);
  for (int i = 0; i < tiles * layout.kv_heads; ++i) one_tile(i);
}

// The rows and the mean of one head in one tile.
class TileRows {
 public:
  TileRows(const Sequence& sequence, int layer, int head, int position)
      : layout_(sequence.layout()), dim_(layout_.dim()), begin_(layout_.tile_begin(position)) {
    uint8_t* block = sequence.block(layer, position / layout_.block_len);
    rows_ = block + layout_.row_offset(head, begin_ % layout_.block_len);
    stored_mean_ = block + layout_.mean_offset(head, begin_ % layout_.block_len / kTile);
    if (layout_.transform) kernels().decode(Format::FP16, stored_mean_, dim_, mean_);
  }

  void set_mean(const float* mean) {
    kernels().encode(Format::FP16, mean, dim_, stored_mean_);
    kernels().decode(Format::FP16, stored_mean_, dim_, mean_);
  }

  // Overwrites its arguments.
  void put(int position, float* key, float* value) const {
    if (layout_.transform) {
      for (int c = 0; c < dim_; ++c) key[c] -= mean_[c];
      kernels().rotate(key, dim_);
    }
    kernels().encode(layout_.k_format, key, dim_, row(position));
    if (!value) return;
    if (layout_.transform) kernels().rotate(value, dim_);
    kernels().encode(layout_.v_format, value, dim_, row(position) + layout_.k_bytes());
  }

  void get_key(int position, float* key) const {
    kernels().decode(layout_.k_format, row(position), dim_, key);
    if (!layout_.transform) return;
    kernels().rotate(key, dim_);
    for (int c = 0; c < dim_; ++c) key[c] += mean_[c];
  }

  void get_value(int position, float* value) const {
    kernels().decode(layout_.v_format, row(position) + layout_.k_bytes(), dim_, value);
    if (layout_.transform) kernels().rotate(value, dim_);
  }

 private:
  uint8_t* row(int position) const { return rows_ + (position - begin_) * layout_.pair_bytes(); }

  const Layout& layout_;
  const int dim_, begin_;
  uint8_t *rows_, *stored_mean_;
  float mean_[kMaxDim];
};

// A tile's mean comes from the rows that open it. When later rows complete it and the earlier ones are still
// held exactly, those are encoded again about the true mean. Otherwise the mean stays, and so do they.
void centre(TileRows& tile, const Sequence& sequence, int layer, int head, int from, const View& keys) {
  const Layout& layout = sequence.layout();
  const ExactRows& exact = sequence.layers[layer].exact;
  const int dim = layout.dim(), begin = layout.tile_begin(from), to = from + static_cast<int>(keys.shape[0]);
  if (from > begin && !(to == layout.tile_end(from) && exact.holds(begin, from))) return;
  float mean[kMaxDim] = {}, key[kMaxDim];
  for (int position = begin; position < to; ++position) {
    if (position < from) {
      kernels().decode(Format::FP16, exact.row(head, position), dim, key);
    } else {
      load_row(keys[position - from][head], key);
    }
    for (int c = 0; c < dim; ++c) mean[c] += key[c];
  }
  for (int c = 0; c < dim; ++c) mean[c] /= static_cast<float>(to - begin);
  tile.set_mean(mean);
  for (int position = begin; position < from; ++position) {
    kernels().decode(Format::FP16, exact.row(head, position), dim, key);
    tile.put(position, key, nullptr);
  }
}

void keep_exact(const Layout& layout, ExactRows& exact, int begin, const View& keys, const View& values) {
  const int dim = layout.dim(), end = begin + static_cast<int>(keys.shape[0]);
  exact.extend(layout, begin, end);
  float row[kMaxDim];
  for (int position = begin; position < end; ++position) {
    if (position >= exact.sink_end()) position = std::max(position, exact.recent_begin());
    for (int head = 0; head < layout.kv_heads; ++head) {
      load_row(keys[position - begin][head], row);
      kernels().encode(Format::FP16, row, dim, exact.row(head, position));
      load_row(values[position - begin][head], row);
      kernels().encode(Format::FP16, row, dim, exact.row(head, position) + 2 * dim);
    }
  }
}

void check_magnitude(const Layout& layout, Format format, float top, const char* what) {
  if (!std::isfinite(top)) fail<ValueError>("the ", what, " hold ", top, ", and must be finite");
  if (top > layout.limit(format)) {
    fail<ValueError>("the ", what, " hold a magnitude of ", top, ", and ", format_name(format),
                     layout.transform ? " with key_transform" : "", " stores at most ", layout.limit(format),
                     "; use kv_type BF16 or FP32");
  }
}

}  // namespace

void check_magnitudes(const Layout& layout, float key, float value) {
  check_magnitude(layout, layout.k_format, key, "keys");
  check_magnitude(layout, layout.v_format, value, "values");
}

void check_rows(Team& team, const Layout& layout, const View& keys, const View& values) {
  for_tiles(team, layout, 0, static_cast<int>(keys.shape[0]), [&](int head, int from, int to) {
    float key[kMaxDim], value[kMaxDim];
    for (int i = from; i < to; ++i) {
      load_row(keys[i][head], key);
      load_row(values[i][head], value);
      check_magnitudes(layout, kernels().largest(key, layout.dim()), kernels().largest(value, layout.dim()));
    }
  });
}

void write_rows(Team& team, Sequence& sequence, int layer, int begin, const View& keys, const View& values) {
  const Layout& layout = sequence.layout();
  const int end = begin + static_cast<int>(keys.shape[0]);
  sequence.advance(layer, begin, end);
  for_tiles(team, layout, begin, end, [&](int head, int from, int to) {
    TileRows tile(sequence, layer, head, from);
    if (layout.transform) centre(tile, sequence, layer, head, from, keys.slice(from - begin, to - begin));
    float key[kMaxDim], value[kMaxDim];
    for (int position = from; position < to; ++position) {
      load_row(keys[position - begin][head], key);
      load_row(values[position - begin][head], value);
      tile.put(position, key, value);
    }
  });
  if (layout.transform && begin < end) keep_exact(layout, sequence.layers[layer].exact, begin, keys, values);
}

void read_rows(Team& team, const Sequence& sequence, int layer, int begin, const View& keys, const View& values) {
  const Layout& layout = sequence.layout();
  const ExactRows& exact = sequence.layers[layer].exact;
  const int dim = layout.dim();
  for_tiles(team, layout, begin, begin + static_cast<int>(keys.shape[0]), [&](int head, int from, int to) {
    const TileRows tile(sequence, layer, head, from);
    float key[kMaxDim], value[kMaxDim];
    for (int position = from; position < to; ++position) {
      if (position < exact.sink_end() || exact.holds(position, position + 1)) {
        kernels().decode(Format::FP16, exact.row(head, position), dim, key);
        kernels().decode(Format::FP16, exact.row(head, position) + 2 * dim, dim, value);
      } else {
        tile.get_key(position, key);
        tile.get_value(position, value);
      }
      store_row(key, keys[position - begin][head]);
      store_row(value, values[position - begin][head]);
    }
  });
}

void read_block_keys(const Sequence& sequence, int layer, int head, int begin, int count, float* out) {
  const Layout& layout = sequence.layout();
  for (int position = begin; position < begin + count;) {
    const TileRows tile(sequence, layer, head, position);
    for (const int end = std::min(begin + count, layout.tile_end(position)); position < end; ++position) {
      tile.get_key(position, out + int64_t{position - begin} * layout.dim());
    }
  }
}

}  // namespace skv
