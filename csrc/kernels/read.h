// Reading memory and doing nothing with it: what the other kernels are measured against.
#pragma once

#include "kernels/chunk.h"

namespace skv::SKV_ISA {

static float read(const uint8_t* data, int64_t bytes, int streams, bool fetch) {
  constexpr int kAhead = 4096;
  const int64_t length = bytes / streams;
  Words seen{};
  for (int64_t at = 0; at < length; at += 2 * kLine) {
    for (const uint8_t* line = data + at; line < data + bytes; line += length) {
      if (fetch) prefetch(line + kAhead), prefetch(line + kAhead + kLine);
      Words both{};
      SKV_UNROLL for (int i = 0; i < 2 * kLine; i += sizeof(Words)) both |= load<Words>(line + i);
      seen |= both;
    }
  }
  return sum_lanes((Vec)(seen & 0x3f000000u));
}

}  // namespace skv::SKV_ISA
