// A model's own layers on the GPU: products with quantized weights, and the glue between its matrices.
#pragma once

#include "base/delta_rule.h"
#include "base/glue.h"
#include "base/weight_formats.h"
#include "cuda/tensor.h"

namespace skv::cuda {

// Quantized weights, with the CPU's values in another order. A row is padded to spans of 128 columns, and holds all its
// codes, then all its scales, then any zero points, then zeros up to a multiple of 32 bytes. Within each 64
// bytes of codes the 32-bit words are transposed, so that the 16 bytes of lane t have the t-th word of each 16 that
// ggml stores together. The formats of base/ggml_formats.h keep the CPU's order instead.
struct PackedMatrix {
  const uint8_t* data;
  int rows, columns;
  WeightFormat format;
  const uint32_t* grid;  // for the formats that have one
};

constexpr int kMaxMultiplied = 32;

// out[tokens][rows] = x[tokens][columns] times the matrix, transposed, for up to kMaxMultiplied tokens in 16 bits.
// `x` starts on a multiple of 16 bytes. With `experts`, such matrices lie one after another, and each of any number of
// tokens names its own.
void multiply(Stream stream, const PackedMatrix& matrix, const void* x, int tokens, void* out, Format format,
              const int64_t* experts);
void unpack(Stream stream, const PackedMatrix& matrix, void* values, Format format);

// Attention over two sets of keys, each with its log-sum-exp, which has one channel. All but `part` are float32.
struct MergeArguments {
  Tensor total, lse, part, part_lse;
  int tokens, heads, dim;
};

// Merges the part into the total.
void merge_parts(Stream stream, const MergeArguments& arguments);

void rms_norm(Stream stream, const NormArguments& norm);
void rotary(Stream stream, const RotaryArguments& rope);
void delta_rule(Stream stream, const DeltaRuleArguments& arguments);

}  // namespace skv::cuda
