// The sketch of one head's keys in one tile: two bits a token on the half of the channels that stray furthest
// from their mean.
//
//   uint32   codes[channels / 16][width]   16 slots of 2 bits for one token, slot 0 lowest
//   float16  mean[dim]
//   bfloat16 step[channels]
//   uint8    channel[channels]             which channel each slot holds
//
// A key is estimated as mean + (code - 1.5) * step in the chosen channels, and as the mean in the others.
// Consecutive words belong to consecutive tokens, so vector lanes and GPU threads each take one token.
#pragma once

#include "base/format.h"

namespace skv {

// Tokens nominated from the sketch for each one that is kept after rescoring.
constexpr int kCandidatesPerToken = 2;
constexpr int kSlotsPerWord = 16;
constexpr float kCodeCentre = 1.5f;

// Four even levels span the furthest that a channel strays from its mean. Levels fitted to the variance would
// clip the unusual keys, and those are the ones that queries look for.
SKV_SHARED float sketch_step(float reach) { return reach < 1e30f ? reach / 2 : 1e30f; }

SKV_SHARED int sketch_width(int block_len) {
  return block_len < kTile ? static_cast<int>(round_up(block_len, 32)) : kTile;
}
SKV_SHARED int sketch_channels(int dim) { return static_cast<int>(round_up(dim / 2, kSlotsPerWord)); }
SKV_SHARED int sketch_mean_offset(int dim, int width) { return sketch_channels(dim) / 4 * width; }
SKV_SHARED int sketch_step_offset(int dim, int width) { return sketch_mean_offset(dim, width) + 2 * dim; }
SKV_SHARED int sketch_channel_offset(int dim, int width) {
  return sketch_step_offset(dim, width) + 2 * sketch_channels(dim);
}
SKV_SHARED int sketch_bytes(int dim, int width) {
  return static_cast<int>(round_up(sketch_channel_offset(dim, width) + sketch_channels(dim), 32));
}

}  // namespace skv
