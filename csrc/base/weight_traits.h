// What describes a format of weights, apart from its decoder.
#pragma once

#include "base/format.h"

#ifdef __CUDACC__
#define SKV_DECODER static __device__ __forceinline__ auto
#else
#define SKV_DECODER static inline __attribute__((always_inline)) auto
#endif

namespace skv {

// In place of a zero: the codes are signed bytes. All other codes are below 128.
constexpr int kSignedCodes = 128;

// A format's sizes, which Python reads too.
struct WeightTraits {
  const char* name;
  int block, bytes;                     // a block's weights, and its size
  int group = 0;                        // weights that share a scale, or 0 for plain floats
  int code_bytes = 0, scale_bytes = 0;  // of a block that a GPU reorders; any others hold zero points
  bool ggml = false;                    // it is read as base/ggml_formats.h says, and the CPU multiplies it as integers
  int zero = 0;                         // the code of such a format that stands for 0
};

SKV_SHARED WeightTraits ggml_traits(const char* name, int block, int bytes, int group, int zero = 0) {
  return {name, block, bytes, group, 0, 0, true, zero};
}

// Whether a format's decoder adds an offset to each group.
template <class F, class Reader>
concept HasOffsets = requires(const Reader& block) { F::offset(block); };

}  // namespace skv
