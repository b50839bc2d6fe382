#include "model/layers.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <vector>

#include "model/aligned.h"

namespace skv {
namespace {

// A work item's weights stay in the second-level cache while every token passes over them.
constexpr int64_t kValuesPerItem = 1 << 16;
constexpr int kRowsPerTile = 12;  // a multiple of every kernel's
// From this many tokens on, decoding a quantized item once is quicker than in every tile.
constexpr int kDecodesFrom = 9;
// From this many on, they go into panels: kPanelTokens at a time, against blocks of weights that stay in the caches.
constexpr int kPanelsFrom = 65, kPanelTokens = 1024;
constexpr int kBlockRows = 16 * kPanelRows, kBlockColumns = 96;
constexpr int kTransposedColumns = 32;  // at a time
static_assert(std::ranges::all_of(WeightFormats::kTraits, [](auto x) { return x.block % kTransposedColumns == 0; }));
// The rounded tokens of one pass over ggml's blocks stay in the second-level cache, unless too few would share a pass.
constexpr int kRoundedTokenBytes = 512 << 10, kMinRounded = 48;
constexpr int kBandRows = 16;  // a multiple of every kernel's

// Calls body(first, count) for stretches of rows, on one thread if there is little to do.
template <class Body>
void for_rows(Team& team, int64_t rows, int64_t columns, Body body) {
  const int64_t each = round_up(ceil_div(kValuesPerItem, columns), kRowsPerTile);
  team.for_each(static_cast<int>(ceil_div(rows, each)),
                [&](int i) { body(i * each, static_cast<int>(std::min(each, rows - i * each))); });
}

Matrix part_of(const Matrix& matrix, int64_t first, int count) {
  return {matrix.data + first * weight_bytes(traits_of(matrix.format), matrix.columns), count, matrix.columns,
          matrix.format, matrix.grid};
}

void rotate_row(const RotaryArguments& rope, const float* __restrict x, const float* cos, const float* sin,
                float* __restrict out) {
  const int half = rope.rotary / 2;
  for (int c = 0; c < half; ++c) out[c] = x[c] * cos[c] - x[c + half] * sin[c];
  for (int c = half; c < rope.rotary; ++c) out[c] = x[c] * cos[c] + x[c - half] * sin[c];
  std::copy(x + rope.rotary, x + rope.head_dim, out + rope.rotary);
}

void multiply_panels(Team& team, const Matrix& matrix, const float* x, int tokens, float* out) {
  const int width = kernels().panel_width, panels = ceil_div(tokens, width);
  const WeightTraits& traits = traits_of(matrix.format);
  const int most_depth = round_up(kBlockColumns, traits.block);
  const int64_t columns = matrix.columns, stride = weight_bytes(traits, columns);
  thread_local std::vector<float> shared, own;
  float* transposed = aligned_floats(shared, panels * columns * width);
  team.for_each(panels, [&](int panel) {
    float* to = transposed + panel * columns * width;
    for (int first = 0; first < columns; first += kTransposedColumns) {
      for (int t = 0; t < width; ++t) {
        const float* from = x + std::min(panel * width + t, tokens - 1) * columns;
        for (int c = first; c < first + kTransposedColumns; ++c) to[c * width + t] = from[c];
      }
    }
  });
  team.for_each(ceil_div(matrix.rows, kBlockRows), [&](int item) {
    const int first = item * kBlockRows, rows = std::min(kBlockRows, matrix.rows - first);
    const int floats = kBlockRows * (most_depth + panels * width);
    float *weights = aligned_floats(own, floats), *sums = weights + kBlockRows * most_depth;
    std::fill_n(weights, floats, 0.f);
    for (int64_t column = 0; column < columns; column += most_depth) {
      const int depth = std::min<int>(most_depth, columns - column);
      uint8_t* blocks = matrix.data + first * stride + weight_bytes(traits, column);
      for (int r = 0; r < rows; ++r) {
        kernels().unpack({blocks + r * stride, 1, depth, matrix.format}, weights + r * depth);
      }
      for (int panel = 0; panel < panels; ++panel) {
        kernels().multiply_panel(weights, rows, depth, transposed + (panel * columns + column) * width,
                                 sums + panel * kBlockRows * width);
      }
    }
    for (int64_t t = 0; t < tokens; ++t) {
      const float* from = sums + t / width * kBlockRows * width + t % width;
      for (int r = 0; r < rows; ++r) out[t * matrix.rows + first + r] = from[r * width];
    }
  });
}

// Calls body(first, count) for stretches of rows that shrink towards the end, as OpenMP's guided schedule has them.
// Prefetching starts cold in each, so they are few, and yet the threads finish together.
template <class Body>
void for_long_stretches(Team& team, int rows, int64_t columns, Body body) {
  const int least = round_up(ceil_div(kValuesPerItem / 2, columns), kBandRows);
  const int threads = std::min<int>(team.size(), ceil_div(rows, least));
  if (threads <= 1) return body(0, rows);
  std::atomic<int> next{0};
  team.for_each(threads, [&](int) {
    while (true) {
      const int count = round_up(std::max(least, (rows - next) / threads * 3 / 4), kBandRows);
      const int first = next.fetch_add(count);
      if (first >= rows) return;
      body(first, std::min(count, rows - first));
    }
  });
}

void multiply_rounded(Team& team, const Matrix& matrix, const float* x, int tokens, float* out) {
  const int64_t columns = matrix.columns, floats = rounded_bytes(columns) / sizeof(float);
  const int most = std::clamp<int64_t>(kRoundedTokenBytes / rounded_bytes(columns), kMinRounded, kMaxRounded);
  thread_local std::vector<float> buffer;
  float* rounded = aligned_floats(buffer, std::min(most, tokens) * floats);
  for (int count; tokens > 0; tokens -= count, x += count * columns, out += int64_t{count} * matrix.rows) {
    count = ceil_div(tokens, ceil_div(tokens, most));
    for_rows(team, count, columns, [&](int64_t first, int some) {
      for (int64_t t = first; t < first + some; ++t) {
        kernels().round_token(matrix.format, x + t * columns, columns, rounded + t * floats);
      }
    });
    for_long_stretches(team, matrix.rows, columns, [&](int first, int rows) {
      kernels().multiply_bytes(part_of(matrix, first, rows), rounded, count, out + first, matrix.rows);
    });
  }
}

}  // namespace

void multiply(Team& team, const Matrix& matrix, const float* x, int tokens, float* out) {
  if (traits_of(matrix.format).ggml) return multiply_rounded(team, matrix, x, tokens, out);
  if (tokens >= kPanelsFrom) {
    for (int64_t t = 0; t < tokens; t += kPanelTokens) {
      multiply_panels(team, matrix, x + t * matrix.columns, std::min<int>(kPanelTokens, tokens - t),
                      out + t * matrix.rows);
    }
    return;
  }
  for_rows(team, matrix.rows, matrix.columns, [&](int64_t first, int count) {
    Matrix part = part_of(matrix, first, count);
    if (traits_of(part.format).group && tokens >= kDecodesFrom) {
      thread_local std::vector<float> decoded;
      decoded.resize(std::max<size_t>(decoded.size(), int64_t{count} * part.columns));
      kernels().unpack(part, decoded.data());
      part = {reinterpret_cast<uint8_t*>(decoded.data()), count, part.columns, WeightFormats::kPlaceOf<weights::FP32>};
    }
    kernels().multiply(part, x, tokens, out + first, matrix.rows);
  });
}

void pack(Team& team, const float* values, Format encoder, const Matrix& matrix) {
  for_rows(team, matrix.rows, matrix.columns, [&](int64_t first, int count) {
    kernels().encode(encoder, values + first * matrix.columns, count * matrix.columns,
                     part_of(matrix, first, count).data);
  });
}

void unpack(Team& team, const Matrix& matrix, float* values) {
  for_rows(team, matrix.rows, matrix.columns, [&](int64_t first, int count) {
    kernels().unpack(part_of(matrix, first, count), values + first * matrix.columns);
  });
}

void rms_norm(Team& team, const NormArguments& norm) {
  constexpr int kSums = 16;  // side by side, so that the loop vectorizes
  const float* weight = static_cast<const float*>(norm.weight);
  const int columns = norm.columns;
  for_rows(team, norm.rows, columns, [&](int64_t first, int count) {
    for (int64_t row = first; row < first + count; ++row) {
      const float* x = static_cast<const float*>(norm.x) + row * columns;
      float *out = static_cast<float*>(norm.out) + row * columns, sums[kSums] = {}, total = 0;
      int c = 0;
      for (; c + kSums <= columns; c += kSums) {
        for (int i = 0; i < kSums; ++i) sums[i] += x[c + i] * x[c + i];
      }
      for (; c < columns; ++c) total += x[c] * x[c];
      for (const float sum : sums) total += sum;
      const float factor = 1 / std::sqrt(total / columns + norm.epsilon), offset = norm.offset;
      for (c = 0; c < columns; ++c) out[c] = x[c] * factor * (offset + weight[c]);
    }
  });
}

void rotary(Team& team, const RotaryArguments& rope) {
  const int64_t per_token = int64_t{rope.heads[0] + rope.heads[1]} * rope.head_dim;
  for_rows(team, int64_t{rope.batch} * rope.tokens, per_token, [&](int64_t first, int count) {
    for (int64_t i = first; i < first + count; ++i) {
      const auto at = [&](const HeadTensor& tensor, int head) {
        return static_cast<float*>(tensor.data) + tensor.row(i / rope.tokens, head, i % rope.tokens);
      };
      for (int which = 0; which < 2; ++which) {
        for (int head = 0; head < rope.heads[which]; ++head) {
          rotate_row(rope, at(rope.in[which], head), at(rope.cos, 0), at(rope.sin, 0), at(rope.out[which], head));
        }
      }
    }
  });
}

}  // namespace skv
