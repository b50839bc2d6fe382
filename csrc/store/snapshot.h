// A sequence's bulk data as saved files hold it (docs/format.md), copied a few blocks at a time.
// Callers hold the store's mutex, and have checked what they put in.
#pragma once

#include <span>
#include <string>

#include "store/sequence.h"

namespace skv {

// What a block has in one layer.
enum class Part : int {
  ROWS,        // base/layout.h, with zeros past the layer's last token
  SUMMARIES,   // [kv_heads][summary_bytes]
  IMPORTANCE,  // float32 [block_len][q_heads]
  ANCHORS,     // int32 [q_heads][anchor_num] offsets, or all -1
};

// In the next four functions `block_len` is the file's, and blocks are the file's blocks. It may differ from the
// store's for ROWS without the key transform. If both lengths are multiples of a tile, it may also differ for ROWS with
// the transform, and for the SUMMARIES of SKETCH. Any other difference throws ValueError.

// The size of a part of one block.
int64_t part_bytes(const Sequence& sequence, Part part, int block_len);

// How many of the first blocks have this part. Only full blocks count as having summaries.
int blocks_with(const Sequence& sequence, int layer, Part part, int block_len);

// Copy whole blocks from `first` on. Each must begin within the layer's length, and the last may reach past it.
// `copy_in` first takes its own copy of any shared block that it writes.
void copy_out(const Sequence& sequence, int layer, Part part, int first, std::span<uint8_t> bytes, int block_len);
void copy_in(Sequence& sequence, int layer, Part part, int first, std::span<const uint8_t> bytes, int block_len);

// The key transform's exact rows, each float16 [tokens][kv_heads][2][dim]. The recent ones end at the length.
struct ExactCopy {
  std::string sink, recent;
};

ExactCopy exact_rows(const Sequence& sequence, int layer);
void set_exact_rows(Sequence& sequence, int layer, const ExactCopy& copy);

}  // namespace skv
