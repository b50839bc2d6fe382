// The products for kernels/attend.h, in any format, on the vector unit.
#pragma once

#include "kernels/float_rows.h"
#include "kernels/quantized_rows.h"

namespace skv::SKV_ISA {

// Computes one pass's query-key and weight-value products with vector instructions.
class VectorProducts {
 public:
  VectorProducts(const RowList& list, const float* q, int heads) : list_(list), q_(q), heads_(heads) {
    if (is_quantized(list.k_format) && !list.scores) short_q_.load_from(q, heads, list.dim);
  }

  void dot(const uint8_t* const* rows, int count, ChunkScores scores, RowPrefetcher& ahead) const {
    with_format(list_.k_format, [&](auto format) {
      constexpr Format F = format.value;
      if constexpr (is_quantized(F)) {
        dot_quantized<F>(rows, short_q_, heads_, list_.dim, scores, ahead);
      } else {
        for_head_tiles(heads_, [&](int g, auto tile) {
          dot_floats<F, tile.value>(rows, count, q_ + g * list_.dim, list_.dim, scores + g, ahead, head_tiles(heads_));
        });
      }
    });
  }

  void add(const uint8_t* const* rows, int count, ChunkScores weights, float* out, RowPrefetcher& ahead) const {
    with_format(list_.v_format, [&](auto format) {
      constexpr Format F = format.value;
      if constexpr (is_quantized(F)) {
        add_quantized<F>(rows, list_.v_offset, weights, heads_, list_.dim, out, ahead);
      } else {
        for_head_tiles(heads_, [&](int g, auto tile) {
          add_floats<F, tile.value>(rows, count, list_.v_offset, weights + g, list_.dim, out + g * list_.dim, ahead,
                                    head_tiles(heads_));
        });
      }
    });
  }

 private:
  const RowList& list_;
  const float* q_;
  int heads_;
  ShortQueries short_q_;
};

}  // namespace skv::SKV_ISA
