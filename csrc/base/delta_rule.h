// Some tokens' steps of a gated delta rule, the linear attention of the Qwen3.5 family, between its projections.
//
// A causal convolution and SiLU give each token's queries, keys and values. Queries and keys are normalized. A value
// head's state S, [key_dim][value_dim], decays, gains k (v - S'k)' * sigmoid(b), and is read by the query. An RMS norm
// of the result, times SiLU of the gate, is the output.
#pragma once

#include <cmath>

#include "base/format.h"

namespace skv {

constexpr int kMaxDeltaDim = 128, kMaxConvWidth = 8;

// Contiguous rows, one for each token. The stride is in elements.
struct TokenRows {
  void* data;
  int64_t stride;
};

// The sizes and tensors of one layer's call. All but the TokenRows are contiguous.
struct DeltaRuleArguments {
  Format format, state_format;  // the latter is that of `state` and `kept_states`
  int batch, tokens, key_heads, value_heads, key_dim, value_dim, conv_width;
  float epsilon;
  TokenRows qkv, gate, b, a;  // [batch * tokens][channels]
  const void *conv_weight, *a_log, *dt_bias, *norm_weight;
  // Updated in place: the latest inputs, [batch][channels][conv_width], and [batch][value_heads][key_dim][value_dim].
  void *conv_state, *state;
  // Copies of those after each token but the last, by token. They are null for a prompt.
  TokenRows kept_conv_states, kept_states;
  void *convolved, *out;  // working memory like `qkv`; [batch * tokens][value_heads][value_dim]

  SKV_METHOD int channels() const { return 2 * key_heads * key_dim + value_heads * value_dim; }
  // Where a value head's queries, keys and values start among the channels.
  SKV_METHOD int q_channel(int head) const { return head / (value_heads / key_heads) * key_dim; }
  SKV_METHOD int k_channel(int head) const { return key_heads * key_dim + q_channel(head); }
  SKV_METHOD int v_channel(int head) const { return 2 * key_heads * key_dim + head * value_dim; }
};

SKV_SHARED float sigmoid(float x) { return 1 / (1 + expf(-x)); }

// What a state is multiplied by at a token.
SKV_SHARED float decay_of(float a_log, float a_with_bias) {
  return expf(-expf(a_log) * (a_with_bias > 20 ? a_with_bias : log1pf(expf(a_with_bias))));
}

// What gives a query or a key a length of one.
SKV_SHARED float unit_factor(float sum_of_squares) {
#ifdef __CUDA_ARCH__
  return rsqrtf(sum_of_squares + 1e-6f);
#else
  return 1 / sqrtf(sum_of_squares + 1e-6f);
#endif
}

}  // namespace skv
