// One token of one head as the GPU keeps it: the stored key and value rows, and with the key transform, the float16
// mean of the key's tile. Whatever is not quantized starts at a multiple of 16 bytes.
#pragma once

#include "base/layout.h"

namespace skv {

// The byte offsets of a hot row's value and mean, and the row's size.
struct HotRow {
  int value, mean, bytes;  // the key comes first
};

SKV_SHARED HotRow hot_row(const Layout& layout) {
  const int value = round_up(layout.k_bytes(), is_quantized(layout.v_format) ? 1 : 16);
  const int mean = round_up(value + row_bytes(layout.v_format, layout.dim()), 16);
  return {value, mean, mean + (layout.transform ? 2 * layout.dim() : 0)};
}

}  // namespace skv
