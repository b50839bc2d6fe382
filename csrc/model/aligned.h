// Working memory for the panel kernels.
#pragma once

#include <cstdint>
#include <vector>

namespace skv {

// Returns `count` floats of a buffer that start on a cache line, and grows it if need be.
inline float* aligned_floats(std::vector<float>& buffer, size_t count) {
  constexpr size_t kPerLine = 16;
  if (buffer.size() < count + kPerLine) buffer.resize(count + kPerLine);
  return buffer.data() + -reinterpret_cast<uintptr_t>(buffer.data()) / sizeof(float) % kPerLine;
}

}  // namespace skv
