// base/delta_rule.h on the CPU, in float32.
#include <algorithm>

#include "model/layers.h"

namespace skv {
namespace {

constexpr int kChannelsPerItem = 512;

float* floats(void* data) { return static_cast<float*>(data); }
const float* floats(const void* data) { return static_cast<const float*>(data); }
float* row_of(const TokenRows& rows, int row) { return floats(rows.data) + row * rows.stride; }

float sum_of_squares(const float* x, int count) {
  float sum = 0;
  for (int i = 0; i < count; ++i) sum += x[i] * x[i];
  return sum;
}

void convolve(const DeltaRuleArguments& d, int b, int channel) {
  const int width = d.conv_width;
  const int64_t at = (int64_t{b} * d.channels() + channel) * width;
  const float* weights = floats(d.conv_weight) + channel * width;
  float* latest = floats(d.conv_state) + at;
  for (int token = 0, row = b * d.tokens; token < d.tokens; ++token, ++row) {
    float sum = 0;
    for (int i = 0; i < width; ++i) {
      latest[i] = i + 1 < width ? latest[i + 1] : row_of(d.qkv, row)[channel];
      sum += weights[i] * latest[i];
    }
    floats(d.convolved)[int64_t{row} * d.channels() + channel] = sum * sigmoid(sum);
    if (d.kept_conv_states.data && token + 1 < d.tokens) {
      std::copy_n(latest, width, row_of(d.kept_conv_states, token) + at);
    }
  }
}

// Takes one token through one head's state, and leaves what the query reads in `read`.
void update(const DeltaRuleArguments& d, int row, int head, float* __restrict state, float* __restrict read) {
  const float* mixed = floats(d.convolved) + int64_t{row} * d.channels();
  const float *q = mixed + d.q_channel(head), *k = mixed + d.k_channel(head), *v = mixed + d.v_channel(head);
  const int rows = d.key_dim, columns = d.value_dim;
  const float q_factor = unit_factor(sum_of_squares(q, rows)) / std::sqrt(static_cast<float>(rows));
  const float k_factor = unit_factor(sum_of_squares(k, rows)), beta = sigmoid(row_of(d.b, row)[head]);
  const float decay = decay_of(floats(d.a_log)[head], row_of(d.a, row)[head] + floats(d.dt_bias)[head]);
  float delta[kMaxDeltaDim] = {};
  for (int i = 0; i < rows; ++i) {
    const float key = k[i] * k_factor;
    for (int j = 0; j < columns; ++j) delta[j] += key * state[i * columns + j];
  }
  for (int j = 0; j < columns; ++j) delta[j] = (v[j] - decay * delta[j]) * beta;
  for (int i = 0; i < rows; ++i) {
    const float key = k[i] * k_factor, query = q[i] * q_factor;
    for (int j = 0; j < columns; ++j) {
      state[i * columns + j] = decay * state[i * columns + j] + key * delta[j];
      read[j] += query * state[i * columns + j];
    }
  }
}

void run_head(const DeltaRuleArguments& d, int b, int head) {
  const int64_t size = d.key_dim * d.value_dim, at = (b * d.value_heads + head) * size;
  float* state = floats(d.state) + at;
  for (int token = 0, row = b * d.tokens; token < d.tokens; ++token, ++row) {
    float read[kMaxDeltaDim] = {};
    update(d, row, head, state, read);
    if (d.kept_states.data && token + 1 < d.tokens) {
      std::copy_n(state, size, row_of(d.kept_states, token) + at);
    }
    const float factor = 1 / std::sqrt(sum_of_squares(read, d.value_dim) / d.value_dim + d.epsilon);
    const float* gate = row_of(d.gate, row) + head * d.value_dim;
    float* out = floats(d.out) + (int64_t{row} * d.value_heads + head) * d.value_dim;
    for (int j = 0; j < d.value_dim; ++j) {
      out[j] = read[j] * factor * floats(d.norm_weight)[j] * gate[j] * sigmoid(gate[j]);
    }
  }
}

}  // namespace

void delta_rule(Team& team, const DeltaRuleArguments& d) {
  const int items = static_cast<int>(ceil_div(d.channels(), kChannelsPerItem));
  team.for_each(d.batch * items, [&](int i) {
    const int first = i % items * kChannelsPerItem, end = std::min(d.channels(), first + kChannelsPerItem);
    for (int channel = first; channel < end; ++channel) convolve(d, i / items, channel);
  });
  team.for_each(d.batch * d.value_heads, [&](int i) { run_head(d, i / d.value_heads, i % d.value_heads); });
}

}  // namespace skv
