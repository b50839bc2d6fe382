// What the GPU and the CPU tell each other during a decode step, in host memory that both can reach.
#pragma once

#include <array>
#include <cstdint>

namespace skv {

// Rows that the CPU delivers at a time. The GPU takes each crate as soon as it is full.
constexpr int kCrate = 64;

struct Wanted {
  int32_t head;  // sequence * kv_heads + KV head
  int32_t position;
};

struct Receipt {
  alignas(64) uint32_t full;  // the CPU sets it, and the GPU clears it
};

// Where the GPU lists the rows that it lacks, and the CPU leaves them (base/hot_row.h).
struct Dock {
  Wanted* wanted;
  Receipt* receipts;  // per crate
  uint8_t* rows;
};

// The GPU counts its requests in `rung`, and the CPU copies that count to `answered` when it has replied.
struct Bell {
  alignas(128) uint32_t rung;
  uint32_t expired;  // the GPU gave up waiting, and will not wait again until the bell is reset
  uint64_t order;    // follows a ring: its count in the low half, and the number of wanted rows in the high
  Dock dock;
  alignas(128) uint32_t answered;
  uint32_t failed;  // the latest answer is void
};

// Per sequence.
struct Note {
  int32_t past;                    // tokens before the new one
  int32_t sink_end, recent_begin;  // the GPU attends positions below the first, and from the second on
  int32_t sketched;                // the GPU nominated among the positions below this; -1 if it did not
  int32_t candidates;              // how many, per ranking
  int32_t chosen;                  // tokens per KV head that the GPU chooses and attends itself, or 0
  int32_t rescored;                // its candidates then: the nominated, and those that have no sketch yet
  int32_t unused;
};

// The names of those words, in order, by which Python reads them.
constexpr std::array kStepInfoFields{"past",       "sink_end", "recent_begin", "sketched",
                                     "candidates", "chosen",   "rescored",     "unused"};
static_assert(kStepInfoFields.size() * sizeof(int32_t) == sizeof(Note));

}  // namespace skv
