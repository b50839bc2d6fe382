// The kernels, as one table per instruction set. Everything here is plain data, because the units compiled for
// wider instruction sets must share no inline code with the rest.
#pragma once

#include <cstdint>

#include "base/format.h"
#include "base/weight_formats.h"

namespace skv {

// Kernels work this many rows at a time.
constexpr int kChunk = 32;
// A row list must be followed by this many more readable pointers to rows, for prefetching.
constexpr int kRowPadding = 4 * kChunk;

// Collecting may write this many entries past those that it keeps.
constexpr int kCollectPadding = 16;

// Pointers to the rows that a kernel scores or attends, and their formats.
struct RowList {
  const uint8_t* const* rows;  // each points at a key row, with the value row `v_offset` bytes on
  int count;
  int dim;  // padded
  Format k_format, v_format;
  int v_offset;
  // Optional, [heads][stride]: an amount to add to each product, or finished scores to use in place of the keys.
  const float *bias, *scores;
  int64_t stride;
  bool scattered;  // a hint for prefetching
};

// The query heads that share a KV head.
struct Queries {
  const float* q;  // [heads][dim], already scaled
  int heads;
  float softcap;  // 0 for none
};

// Softmax attention so far, per query head: the output is weighted / total, and the lse is peak + log(total).
// The empty state has a peak of minus infinity and zeros elsewhere.
struct SoftmaxState {
  float* weighted;  // [heads][dim]
  float *peak, *total;
};

// Pointers to the tiles of one KV head's sketch that a scan reads.
struct SketchTiles {
  const uint8_t* const* tiles;
  const int32_t* tokens;  // in each
  int count;
  int dim, width;  // see base/sketch_layout.h
};

// A scan's result per tile and query head: the best estimated score, the sum of the tokens' weights relative
// to the best, and each token's level (base/sketch_layout.h).
struct Estimates {
  float *peaks, *totals;  // [heads][stride]
  int64_t stride;
  uint32_t* levels;  // [tiles][head tiles][width]
};

// A model's weights: contiguous rows, each of whole blocks.
struct Matrix {
  uint8_t* data;
  int rows, columns;
  WeightFormat format;
  const uint32_t* grid = nullptr;  // for the formats that have one
};

// A token that is rounded for ggml's blocks takes kRoundedBytes for every kRoundedColumns, or part of them.
constexpr int kRoundedColumns = 256, kRoundedBytes = 384;
static constexpr int64_t rounded_bytes(int64_t columns) { return ceil_div(columns, kRoundedColumns) * kRoundedBytes; }
// The most rounded tokens that a kernel multiplies at a time.
constexpr int kMaxRounded = 192;

// A panel is [rows][Kernels::panel_width], with a token in each column. Its kernels take this many rows at a time.
constexpr int kPanelRows = 6;
constexpr int kBlockKeys = 12 * kPanelRows;

// Up to kBlockKeys keys and values, `stride` floats apart. Both counts must be readable up to a multiple of kPanelRows.
struct KeyBlock {
  const float *k, *v;
  const float* bias;  // optional: an amount to add to each key's scores
  int count, position, dim, stride;
};

// A panel of scaled queries, with SoftmaxState's fields, and the positions that each query sees. Peaks start finite.
struct QueryPanel {
  const float* q;
  float *weighted, *peak, *total;
  const int32_t *begin, *end;
};

// Sampled prefill's terms, each exp(query . key + offset). So many in a row, `per_sum`, go into one sum.
struct Terms {
  const float *queries, *offsets;  // [count][dim], readable up to a multiple of kPanelRows, and [count]
  int count, dim, per_sum;
};

// One instruction set's kernels, as function pointers.
struct Kernels {
  const char* name;

  // Rows of `dim` floats, a multiple of 16.
  void (*encode)(Format format, const float* x, int dim, uint8_t* row);
  void (*decode)(Format format, const uint8_t* row, int dim, float* out);
  float (*largest)(const float* x, int dim);
  void (*rotate)(float* x, int dim);

  // out[g * stride + i] is query head g's score for row i.
  void (*score)(const RowList& rows, const Queries& queries, float* out, int64_t stride);
  // Adds rows to a state.
  void (*attend)(const RowList& rows, const Queries& queries, const SoftmaxState& state);

  // log(sum(factors * exp(x))). `factors` may be null.
  float (*log_sum_exp)(const float* x, const float* factors, int64_t count);
  // out += exp(x - lse), with the exponent capped at 0.
  void (*add_weights)(const float* x, int64_t count, float lse, float* out);
  // How many of x reach a threshold, and their indices.
  int64_t (*count)(const float* x, int64_t count, float threshold);
  int64_t (*collect)(const float* x, int64_t count, float threshold, int32_t* indices);
  // Copies the values in [low, high) and returns how many. `above` gets the number that reach `high`.
  int64_t (*collect_values)(const float* x, int64_t count, float low, float high, float* values, int64_t* above);

  // Reads `bytes`, a multiple of 4,096, as fast as it can in `streams` (1, 2, 4 or 8) streams: the roofline.
  float (*read)(const uint8_t* data, int64_t bytes, int streams, bool fetch);

  void (*scan)(const SketchTiles& tiles, const Queries& queries, const Estimates& out);
  // out[tile * width + token] (+)= the token's estimated weight, summed over heads, given each head's lse.
  void (*weigh)(const Estimates& estimates, int tiles, int heads, int width, const float* lse, bool add, float* out);

  // Writes all of a matrix's values.
  void (*unpack)(const Matrix& matrix, float* out);
  // out[t * stride + r] = x[t] . the matrix's row r, for any format but ggml's.
  void (*multiply)(const Matrix& matrix, const float* x, int tokens, float* out, int64_t stride);
  // The same for ggml's, with tokens that have been rounded for the format. Those lie end to end from a cache line.
  void (*round_token)(WeightFormat format, const float* x, int columns, void* rounded);
  void (*multiply_bytes)(const Matrix& matrix, const void* rounded, int tokens, float* out, int64_t stride);

  int panel_width;
  // The panel `out` += a[rows][depth] times a panel of `depth` rows.
  void (*multiply_panel)(const float* a, int rows, int depth, const float* panel, float* out);
  // Adds keys to the queries' state. Without `masks`, each query sees them all.
  void (*attend_panel)(const KeyBlock& block, const QueryPanel& panel, float softcap, bool masks);
  // Adds the terms' squares for a panel of keys to the panel `sums`. A square that is huge or NaN counts as 1e30.
  void (*add_squares)(const Terms& terms, const float* panel, float* sums);
};

// The table in use: the best that the CPU has, unless `use_isa` chose another.
const Kernels& kernels();

}  // namespace skv
