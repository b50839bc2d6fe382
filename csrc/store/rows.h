// Keys and values into and out of a sequence. Tensors are [tokens, kv_heads, head_dim].
//
// With the key transform, a key is stored as R(key - its tile's mean) and a value as R(value), where R is
// Kernels::rotate. Outlier channels are mostly offset, which the mean removes, and R spreads what remains, so
// that a group's one scale suits all 32 of its channels. The codecs themselves do not change.
#pragma once

#include "base/view.h"
#include "runtime/team.h"
#include "store/sequence.h"

namespace skv {

// Throw ValueError if a value is not finite, or too large for its format.
void check_magnitudes(const Layout& layout, float key, float value);
void check_rows(Team& team, const Layout& layout, const View& keys, const View& values);

// Stores checked rows at reserved positions from `begin` on. The layer then ends after them.
void write_rows(Team& team, Sequence& sequence, int layer, int begin, const View& keys, const View& values);

// Reads the rows from `begin` on, as attention sees them.
void read_rows(Team& team, const Sequence& sequence, int layer, int begin, const View& keys, const View& values);

// Keys of one head as padded floats, [count][dim], from the blocks alone, since those are what sequences share.
void read_block_keys(const Sequence& sequence, int layer, int head, int begin, int count, float* out);

}  // namespace skv
