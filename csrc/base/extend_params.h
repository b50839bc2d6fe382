// Which tokens an extend step attends. Its queries share one selection, made from their pooled weights.
#pragma once

#include "base/layout.h"
#include "base/selection_params.h"

namespace skv {

// Tokens whose queries scan the sketch together. More would need more memory for their estimates, and save little.
constexpr int kPassTokens = 4;

// How many rows to choose for `count` neighbouring tokens, if one alone gets `tokens`. On real models the rows that
// they want between them grow with the root of their number: to 2 times one token's for 4, and 4 to 6 times for 32.
SKV_SHARED int extend_rows(int tokens, int count) {
  int tenths = 10;  // above the one token's
  while ((tenths + 1) * (tenths + 1) <= 49 * count) ++tenths;
  return static_cast<int>(std::min<int64_t>(int64_t{tokens} * (10 + tenths) / 10, 1 << 30));
}

// What all `count` tokens after `past` attend. The window is the first one's, and the others see their own past too.
SKV_SHARED AttendRange extend_range(const SelectionParams& params, int block_len, int past, int count) {
  AttendRange range = attend_range(params, block_len, 1, past + 1);
  range.tokens = extend_rows(range.ranked(), count) + range.extra;
  return range;
}

// The most tiles that `count` tokens can complete.
SKV_SHARED int most_tiles_completed(const Layout& layout, int64_t count) {
  return static_cast<int>(std::min(count, count * layout.tiles() / layout.block_len + 2));
}

}  // namespace skv
