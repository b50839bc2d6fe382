// What the GPU and the CPU tell each other during a decode step, in host memory that both can reach.
#pragma once

#include <cstdint>

namespace skv {

// The GPU counts its requests in `rung`, and the CPU copies that count to `answered` when it has replied.
struct Bell {
  alignas(128) uint32_t rung;
  uint32_t expired;  // the GPU gave up waiting, and will not wait again until the bell is reset
  alignas(128) uint32_t answered;
  uint32_t failed;  // the latest answer is void
};

// Per sequence.
struct Note {
  int32_t past;                    // tokens before the new one
  int32_t sink_end, recent_begin;  // the GPU attends positions below the first, and from the second on
  int32_t sketched;                // the GPU nominated among the positions below this; -1 if it did not
  int32_t candidates;              // how many, per ranking
  int32_t unused[3];
};

}  // namespace skv
