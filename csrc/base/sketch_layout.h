// The sketch of one head's keys in one tile: two bits a token on the half of the channels that stray furthest
// from their mean.
//
//   uint32   codes[channels / 16][width]   16 slots of 2 bits for one token, slot 0 lowest
//   float16  mean[dim]
//   bfloat16 step[channels]
//   uint8    channel[channels]             which channel each slot holds, within its span
//
// A byte counts 256 channels, so a wider head has two spans of channels, and each chooses its own half.
// A key is estimated as mean + (code - 1.5) * step in the chosen channels, and as the mean in the others.
// Consecutive words belong to consecutive tokens, so vector lanes and GPU threads each take one token.
#pragma once

#include "base/selection_params.h"

namespace skv {

constexpr int kSlotsPerWord = 16;
constexpr int kSpanChannels = 256, kSpanSlots = kSpanChannels / 2;
constexpr float kCodeCentre = 1.5f;

// How many to nominate from the sketch, of which some are kept after rescoring: twice as many, and up to four
// times for a small budget, where they cost little and a head with a wide spread would otherwise run short.
SKV_SHARED int64_t candidates_for(const AttendRange& range) {
  const int64_t tokens = range.ranked();
  return (tokens < 512 ? 4 * tokens : tokens < 1024 ? 2048 : 2 * tokens) + range.extra;
}

// The distance between a channel's four levels, which span its largest deviation from the mean. Levels fitted to the
// variance would clip the unusual keys, and those are the ones that queries look for.
SKV_SHARED float sketch_step(float deviation) { return deviation < 1e30f ? deviation / 2 : 1e30f; }

// A scan takes four query heads at a time, and leaves a word per token with a byte for each: its level. The tile's
// best has 255, and each step down is an eighth of a factor of two in weight. In bits 20 to 27 of kLevelBase, a
// level makes a float that is in proportion to the weight within 6%. Adding kLevelTop rounds it into a low byte.
constexpr int kHeadTile = 4;
constexpr float kLevelsPerOctave = 8, kLevelTop = 0x1p23f + 1023, kLevelFloor = kLevelTop - 255;
constexpr int kLevelShift = 20;
constexpr uint32_t kLevelBase = 0x30000000u;

SKV_SHARED int head_tiles(int heads) { return (heads + kHeadTile - 1) / kHeadTile; }

SKV_SHARED int sketch_width(int block_len) {
  return block_len < kTile ? static_cast<int>(round_up(block_len, 32)) : kTile;
}
SKV_SHARED int sketch_channels(int dim) { return static_cast<int>(round_up(dim / 2, kSlotsPerWord)); }
// The first channel of a slot's span.
SKV_SHARED int span_begin(int slot) { return slot / kSpanSlots * kSpanChannels; }
SKV_SHARED int sketch_mean_offset(int dim, int width) { return sketch_channels(dim) / 4 * width; }
SKV_SHARED int sketch_step_offset(int dim, int width) { return sketch_mean_offset(dim, width) + 2 * dim; }
SKV_SHARED int sketch_channel_offset(int dim, int width) {
  return sketch_step_offset(dim, width) + 2 * sketch_channels(dim);
}
SKV_SHARED int sketch_bytes(int dim, int width) {
  return static_cast<int>(round_up(sketch_channel_offset(dim, width) + sketch_channels(dim), 32));
}

}  // namespace skv
