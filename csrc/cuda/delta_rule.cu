// base/delta_rule.h on the GPU: two kernels for a step's few tokens, where torch takes about twenty for each.
#include "cuda/delta_prefill.cuh"
#include "cuda/launch.cuh"
#include "cuda/layers.h"

namespace skv::cuda {
namespace {

constexpr int kConvThreads = 128, kConvTokens = 16;
static_assert(kConvTokens >= kMaxConvWidth);
// A head's state lies in a thread block's registers. A thread has one column, and one in so many of its rows.
constexpr int kRowGroups = 4, kOwnRows = kMaxDeltaDim / kRowGroups;

__device__ float load(const DeltaRuleArguments& d, const TokenRows& rows, int row, int channel) {
  return load_value(rows.data, d.format, row * rows.stride + channel);
}

__device__ float rounded(Format format, float x) {
  return format == Format::FP32 ? x : format == Format::FP16 ? float(__half(x)) : float(__nv_bfloat16(x));
}

// A thread takes one channel of a stretch of tokens. The grid is: stretches of tokens, of channels, sequences.
template <class T>
__global__ void __launch_bounds__(kConvThreads) convolve_kernel(const __grid_constant__ DeltaRuleArguments d) {
  const int b = blockIdx.z, channel = blockIdx.y * kConvThreads + threadIdx.x, width = d.conv_width;
  const int begin = blockIdx.x * kConvTokens, end = min(begin + kConvTokens, d.tokens);
  if (!begin && channel < d.channels()) {
    prefetch(static_cast<const T*>(d.conv_weight) + channel * width);
    prefetch(static_cast<const T*>(d.conv_state) + (int64_t{b} * d.channels() + channel) * width);
  }
  await_earlier_kernels();
  if (channel >= d.channels()) return;
  const int64_t first_row = int64_t{b} * d.tokens;
  const int64_t newest = (int64_t{b} * d.channels() + channel + 1) * width - 1;
  const T* inputs = static_cast<const T*>(d.qkv.data) + first_row * d.qkv.stride + channel;
  T* out = static_cast<T*>(d.convolved) + first_row * d.channels() + channel;
  T *state = static_cast<T*>(d.conv_state) + newest, *kept = static_cast<T*>(d.kept_conv_states.data);
  float weights[kMaxConvWidth], latest[kMaxConvWidth];  // the newest first
#pragma unroll
  for (int i = 0; i < kMaxConvWidth; ++i) {
    weights[i] = i < width ? float(static_cast<const T*>(d.conv_weight)[(channel + 1) * width - 1 - i]) : 0;
    latest[i] = i < width ? float(begin ? inputs[(begin - 1 - i) * d.qkv.stride] : state[-i]) : 0;
  }
  T fresh[kConvTokens];
#pragma unroll
  for (int i = 0; i < kConvTokens; ++i) fresh[i] = begin + i < end ? inputs[(begin + i) * d.qkv.stride] : T(0.f);
#pragma unroll
  for (int step = 0; step < kConvTokens; ++step) {
    const int token = begin + step;
    if (token == end) break;
    float sum = 0;
#pragma unroll
    for (int i = kMaxConvWidth - 1; i >= 0; --i) {
      latest[i] = i > 0 ? latest[max(i - 1, 0)] : float(fresh[step]);
      if (i >= width) continue;
      sum += weights[i] * latest[i];
      if (kept && token + 1 < d.tokens) kept[token * d.kept_conv_states.stride + newest - i] = T(latest[i]);
    }
    out[int64_t{token} * d.channels()] = T(sum * sigmoid(sum));
  }
  // The thread that has read the old state writes the new one.
#pragma unroll
  for (int i = 0; i < kMaxConvWidth; ++i) {
    if (!begin && i < width) state[-i] = end == d.tokens ? T(latest[i]) : inputs[(d.tokens - 1 - i) * d.qkv.stride];
  }
}

// Every warp works out the sum of the squares of value(0) to value(kMaxDeltaDim - 1).
template <class Value>
__device__ float sum_of_squares(Value value) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kMaxDeltaDim; i += kWarp) {
    const float x = value(i + threadIdx.x % kWarp);
    sum += x * x;
  }
  return warp_sum(sum);
}

// The grid is: value heads, sequences. Rows and columns past the state's edges hold zeros.
template <Format State>
__global__ void __launch_bounds__(kMaxDeltaDim* kRowGroups) delta_kernel(const __grid_constant__ DeltaRuleArguments d) {
  __shared__ float qk[2][kMaxDeltaDim], recalled[kRowGroups][kMaxDeltaDim], read[kRowGroups][kMaxDeltaDim];
  const int head = blockIdx.x, b = blockIdx.y, column = threadIdx.x % kMaxDeltaDim, group = threadIdx.x / kMaxDeltaDim;
  const int64_t size = d.key_dim * d.value_dim, at = (b * d.value_heads + head) * size + group * d.value_dim + column;
  const bool real = column < d.value_dim;
  const auto holds = [&](int i) { return real && i * kRowGroups + group < d.key_dim; };
  const auto over_groups = [](const auto& sums, int j) { return sums[0][j] + sums[1][j] + sums[2][j] + sums[3][j]; };
  static_assert(kRowGroups == 4);
  const int bytes = size * value_bits(State) / 8;
  prefetch_together(static_cast<const uint8_t*>(d.state) + int64_t{b * d.value_heads + head} * bytes, bytes,
                    threadIdx.x, blockDim.x);
  for (const void* each : {d.a_log, d.dt_bias, d.norm_weight}) prefetch(each);
  await_earlier_kernels();
  float state[kOwnRows];
#pragma unroll
  for (int i = 0; i < kOwnRows; ++i) {
    state[i] = holds(i) ? load_value(d.state, State, at + i * kRowGroups * d.value_dim) : 0;
  }
  const TokenRows mixed{d.convolved, d.channels()};
  const float a_log = load_value(d.a_log, d.format, head), bias = load_value(d.dt_bias, d.format, head);
  const float weight = real ? load_value(d.norm_weight, d.format, column) : 0;
  for (int token = 0, row = b * d.tokens; token < d.tokens; ++token, ++row) {
    if (group < 2) {
      const int first = group ? d.k_channel(head) : d.q_channel(head);
      qk[group][column] = column < d.key_dim ? load(d, mixed, row, first + column) : 0;
    }
    const float v = real ? load(d, mixed, row, d.v_channel(head) + column) : 0;
    const float gate = real ? load(d, d.gate, row, head * d.value_dim + column) : 0;
    const float decay = decay_of(a_log, load(d, d.a, row, head) + bias), beta = sigmoid(load(d, d.b, row, head));
    __syncthreads();
    const float q_factor = unit_factor(sum_of_squares([&](int i) { return qk[0][i]; })) * rsqrtf(d.key_dim);
    const float k_factor = unit_factor(sum_of_squares([&](int i) { return qk[1][i]; }));
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) sum += qk[1][i * kRowGroups + group] * state[i];
    recalled[group][column] = sum;
    __syncthreads();
    const float delta = (v - decay * k_factor * over_groups(recalled, column)) * beta * k_factor;
    const bool last = token + 1 == d.tokens;
    void* target = last ? d.state : d.kept_states.data;
    const int64_t first = at + (last ? 0 : token * d.kept_states.stride);
    sum = 0;
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      const float next = decay * state[i] + qk[1][i * kRowGroups + group] * delta;
      sum += qk[0][i * kRowGroups + group] * next;
      state[i] = rounded(State, next);  // as the next step would find it
      if (holds(i)) store_value(target, State, first + i * kRowGroups * d.value_dim, next);
    }
    read[group][column] = sum * q_factor;
    __syncthreads();
    const float squares = sum_of_squares([&](int j) { return over_groups(read, j); });
    const float out = over_groups(read, column) * rsqrtf(squares / d.value_dim + d.epsilon) * weight;
    if (group == 0 && real) {
      store_value(d.out, d.format, (int64_t{row} * d.value_heads + head) * d.value_dim + column,
                  out * gate * sigmoid(gate));
    }
  }
}

}  // namespace

void delta_rule(Stream stream, const DeltaRuleArguments& d) {
  launch(for_type(d.format, []<class T>(T) { return convolve_kernel<T>; }),
         dim3(ceil_div(d.tokens, kConvTokens), ceil_div(d.channels(), kConvThreads), d.batch), kConvThreads, 0,
         stream_of(stream), d);
  if (!d.kept_states.data) return delta_prefill(stream_of(stream), d);
  const auto kernel = d.state_format == Format::FP32   ? delta_kernel<Format::FP32>
                      : d.state_format == Format::FP16 ? delta_kernel<Format::FP16>
                                                       : delta_kernel<Format::BF16>;
  launch(kernel, dim3(d.value_heads, d.batch), kMaxDeltaDim * kRowGroups, 0, stream_of(stream), d);
}

}  // namespace skv::cuda
