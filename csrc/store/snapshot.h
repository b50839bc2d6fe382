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

int64_t part_bytes(const Sequence& sequence, Part part);

// How many of the first blocks have this part. Only full blocks count as having summaries.
int blocks_with(const Sequence& sequence, int layer, Part part);

// The bytes cover whole blocks from `first` on, within the layer's length.
void copy_out(const Sequence& sequence, int layer, Part part, int first, std::span<uint8_t> bytes);
void copy_in(Sequence& sequence, int layer, Part part, int first, std::span<const uint8_t> bytes);

// The key transform's exact rows, each float16 [tokens][kv_heads][2][dim]. The recent ones end at the length.
struct ExactCopy {
  std::string sink, recent;
};

ExactCopy exact_rows(const Sequence& sequence, int layer);
void set_exact_rows(Sequence& sequence, int layer, const ExactCopy& copy);

}  // namespace skv
