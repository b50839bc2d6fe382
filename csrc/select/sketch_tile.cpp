#include "select/sketch_tile.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/sketch_layout.h"
#include "kernels/kernels.h"
#include "store/rows.h"

namespace skv {
namespace {

void build_sketch(const float* keys, int count, int dim, int width, uint8_t* tile) {
  const int channels = sketch_channels(dim);
  const float half_max = largest_value(Format::FP16);
  float mean[kMaxDim] = {}, deviation[kMaxDim] = {}, step[kMaxDim];
  for (int i = 0; i < count; ++i) {
    for (int c = 0; c < dim; ++c) mean[c] += keys[i * dim + c];
  }
  for (int c = 0; c < dim; ++c) mean[c] = std::fmin(std::fmax(mean[c] / count, -half_max), half_max);
  kernels().encode(Format::FP16, mean, dim, tile + sketch_mean_offset(dim, width));
  kernels().decode(Format::FP16, tile + sketch_mean_offset(dim, width), dim, mean);
  for (int i = 0; i < count; ++i) {
    for (int c = 0; c < dim; ++c) deviation[c] = std::max(deviation[c], std::abs(keys[i * dim + c] - mean[c]));
  }

  uint16_t order[kMaxDim];
  for (int slot = 0; slot < channels; slot += kSpanSlots) {
    uint16_t *begin = order + slot, *end = begin + std::min(kSpanChannels, dim - span_begin(slot));
    std::iota(begin, end, span_begin(slot));
    std::partial_sort(begin, begin + std::min(kSpanSlots, channels - slot), end,
                      [&](int a, int b) { return deviation[a] != deviation[b] ? deviation[a] > deviation[b] : a < b; });
  }
  for (int slot = 0; slot < channels; ++slot) {
    tile[sketch_channel_offset(dim, width) + slot] = order[slot] % kSpanChannels;
    step[slot] = sketch_step(deviation[order[slot]]);
  }
  kernels().encode(Format::BF16, step, channels, tile + sketch_step_offset(dim, width));

  uint32_t* codes = reinterpret_cast<uint32_t*>(tile);
  std::fill_n(codes, channels / kSlotsPerWord * width, 0);
  for (int slot = 0; slot < channels; ++slot) {
    const int c = order[slot], shift = 2 * (slot % kSlotsPerWord);
    uint32_t* words = codes + slot / kSlotsPerWord * width;
    for (int i = 0; i < count; ++i) {
      const float x = keys[i * dim + c] - mean[c];
      words[i] |= static_cast<uint32_t>((x >= -step[slot]) + (x >= 0) + (x > step[slot])) << shift;
    }
  }
}

}  // namespace

void sketch_tile(const Sequence& sequence, int layer, int head, int begin, uint8_t* tile) {
  const Layout& layout = sequence.layout();
  const int count = layout.tile_end(begin) - begin;
  thread_local std::vector<float> keys;
  keys.resize(kTile * layout.dim());
  read_block_keys(sequence, layer, head, begin, count, keys.data());
  build_sketch(keys.data(), count, layout.dim(), sketch_width(layout.block_len), tile);
}

}  // namespace skv
