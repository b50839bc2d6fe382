// Making a sketch (base/sketch_layout.h) from stored keys.
#pragma once

#include "store/sequence.h"

namespace skv {

// Writes the sketch of one head's keys in the full tile that starts at position `begin`.
void sketch_tile(const Sequence& sequence, int layer, int head, int begin, uint8_t* tile);

}  // namespace skv
