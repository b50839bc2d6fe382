// The gated delta rule over a prompt's many tokens. A state's columns are independent, so they spread over the GPU, and
// the norm that joins them follows in a kernel of its own.
#include "cuda/delta_prefill.cuh"
#include "cuda/launch.cuh"

namespace skv::cuda {
namespace {

constexpr int kWarps = 4, kLaneValues = kMaxDeltaDim / kWarp;
// A thread block has kWarp columns of a state in its registers. So many lanes share the rows of two.
constexpr int kRowLanes = 8, kOwnRows = kMaxDeltaDim / kRowLanes, kOwnColumns = 2;
static_assert(kWarps * kWarp / kRowLanes * kOwnColumns == kWarp);
// The tokens that each warp prepares at a time, for all.
constexpr int kWarpTokens = 4, kTileTokens = kWarps * kWarpTokens;

// A lane's part of a token, as it is stored.
template <class T>
struct Inputs {
  T q[kLaneValues], k[kLaneValues], v, a, b;

  __device__ void load(const DeltaRuleArguments& d, int64_t row, int head, int column) {
    const T* mixed = static_cast<const T*>(d.convolved) + row * d.channels();
#pragma unroll
    for (int i = 0; i < kLaneValues; ++i) {
      const int channel = i * kWarp + threadIdx.x % kWarp;
      q[i] = channel < d.key_dim ? mixed[d.q_channel(head) + channel] : T(0.f);
      k[i] = channel < d.key_dim ? mixed[d.k_channel(head) + channel] : T(0.f);
    }
    v = column < d.value_dim ? mixed[d.v_channel(head) + column] : T(0.f);
    a = static_cast<const T*>(d.a.data)[row * d.a.stride + head];
    b = static_cast<const T*>(d.b.data)[row * d.b.stride + head];
  }
};

// A token as the recurrence reads it, and its output.
struct alignas(16) Token {
  float q[kMaxDeltaDim], k[kMaxDeltaDim], v[kWarp], out[kWarp], decay, beta;
};

template <class T>
__device__ float sum_of_squares(const T (&values)[kLaneValues]) {
  float sum = 0;
  for (const T x : values) sum += float(x) * float(x);
  return warp_sum(sum);
}

template <class T>
__device__ void normalize(const T (&values)[kLaneValues], float length, float* out) {
  const float factor = length * unit_factor(sum_of_squares(values));
#pragma unroll
  for (int i = 0; i < kLaneValues; ++i) out[i * kWarp + threadIdx.x % kWarp] = factor * float(values[i]);
}

// A thread's rows come in fours, so that its lanes read a query or a key in whole lines.
__device__ int own_row(int i) { return (i / 4 * kRowLanes + threadIdx.x % kRowLanes) * 4 + i % 4; }

__device__ void read_own(const float* values, float (&own)[kOwnRows]) {
#pragma unroll
  for (int i = 0; i < kOwnRows; i += 4) {
    const float4 four = *reinterpret_cast<const float4*>(values + own_row(i));
    own[i] = four.x, own[i + 1] = four.y, own[i + 2] = four.z, own[i + 3] = four.w;
  }
}

__device__ float column_dot(const float (&x)[kOwnRows], const float (&column)[kOwnRows]) {
  float sums[2] = {};
#pragma unroll
  for (int i = 0; i < kOwnRows; ++i) sums[i % 2] += x[i] * column[i];
  float sum = sums[0] + sums[1];
#pragma unroll
  for (int step = kRowLanes / 2; step > 0; step /= 2) sum += __shfl_xor_sync(kAllLanes, sum, step);
  return sum;
}

__device__ void take(Token& token, int first_column, float (&state)[kOwnColumns][kOwnRows]) {
  float q[kOwnRows], k[kOwnRows], outs[kOwnColumns];
  read_own(token.k, k), read_own(token.q, q);
  const float decay = token.decay, beta = token.beta;
#pragma unroll
  for (int c = 0; c < kOwnColumns; ++c) {
    const float delta = (token.v[first_column + c] - decay * column_dot(k, state[c])) * beta;
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) state[c][i] = fmaf(k[i], delta, decay * state[c][i]);
    outs[c] = column_dot(q, state[c]);
  }
#pragma unroll
  for (int c = 0; c < kOwnColumns; ++c) token.out[first_column + c] = outs[c];
}

// The grid is: stretches of columns, value heads, sequences. Rows and columns past the state's edges hold zeros.
template <class T>
__global__ void __launch_bounds__(kWarps* kWarp) recur_kernel(const __grid_constant__ DeltaRuleArguments d) {
  __shared__ Token tile[kTileTokens];
  const int head = blockIdx.y, lane = threadIdx.x % kWarp, prepared = threadIdx.x / kWarp * kWarpTokens;
  const int first_column = threadIdx.x / kRowLanes * kOwnColumns, column = blockIdx.x * kWarp + lane;
  const int64_t first_row = int64_t{blockIdx.z} * d.tokens;
  float state[kOwnColumns][kOwnRows] = {};
  const auto for_state = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < kOwnColumns * kOwnRows; ++i) {
      const int r = own_row(i / kOwnColumns), c = blockIdx.x * kWarp + first_column + i % kOwnColumns;
      const int64_t at = ((int64_t{blockIdx.z} * d.value_heads + head) * d.key_dim + r) * d.value_dim + c;
      if (r < d.key_dim && c < d.value_dim) visit(state[i % kOwnColumns][i / kOwnColumns], at);
    }
  };
  Inputs<T> inputs[kWarpTokens];
  const auto load_tile = [&](int first) {
#pragma unroll
    for (int i = 0; i < kWarpTokens; ++i) {
      inputs[i].load(d, first_row + min(first + prepared + i, d.tokens - 1), head, column);
    }
  };
  await_earlier_kernels();
  load_tile(0);
  for_state([&](float& x, int64_t at) { x = load_value(d.state, d.state_format, at); });
  const float a_log = load_value(d.a_log, d.format, head), bias = load_value(d.dt_bias, d.format, head);
  for (int first = 0; first < d.tokens; first += kTileTokens) {
#pragma unroll
    for (int i = 0; i < kWarpTokens; ++i) {
      Token& token = tile[prepared + i];
      normalize(inputs[i].q, rsqrtf(d.key_dim), token.q), normalize(inputs[i].k, 1, token.k);
      token.v[lane] = inputs[i].v;
      token.decay = decay_of(a_log, float(inputs[i].a) + bias), token.beta = sigmoid(inputs[i].b);
    }
    __syncthreads();
    load_tile(first + kTileTokens);
    const int count = min(kTileTokens, d.tokens - first);
#pragma unroll 4
    for (int i = 0; i < count; ++i) take(tile[i], first_column, state);
    __syncthreads();
    for (int i = prepared; i < min(count, prepared + kWarpTokens) && column < d.value_dim; ++i) {
      static_cast<T*>(d.out)[((first_row + first + i) * d.value_heads + head) * d.value_dim + column] =
          T(tile[i].out[lane]);
    }
  }
  for_state([&](float x, int64_t at) { store_value(d.state, d.state_format, at, x); });
}

// A warp takes one head of one token, in place. The grid is: tokens, value heads.
template <class T>
__global__ void __launch_bounds__(kWarps* kWarp) gated_norm_kernel(const __grid_constant__ DeltaRuleArguments d) {
  const int head = blockIdx.y * kWarps + threadIdx.x / kWarp;
  await_earlier_kernels();
  if (head >= d.value_heads) return;
  T* out = static_cast<T*>(d.out) + (int64_t{blockIdx.x} * d.value_heads + head) * d.value_dim;
  const T* gates = static_cast<const T*>(d.gate.data) + blockIdx.x * d.gate.stride + head * d.value_dim;
  float values[kLaneValues], factors[kLaneValues];
#pragma unroll
  for (int i = 0; i < kLaneValues; ++i) {
    const int column = i * kWarp + threadIdx.x % kWarp, real = min(column, d.value_dim - 1);
    const float gate = gates[real];
    values[i] = column == real ? float(out[column]) : 0;
    factors[i] = float(static_cast<const T*>(d.norm_weight)[real]) * gate * sigmoid(gate);
  }
  const float factor = rsqrtf(sum_of_squares(values) / d.value_dim + d.epsilon);
#pragma unroll
  for (int i = 0; i < kLaneValues; ++i) {
    const int column = i * kWarp + threadIdx.x % kWarp;
    if (column < d.value_dim) out[column] = T(values[i] * factor * factors[i]);
  }
}

}  // namespace

void delta_prefill(cudaStream_t stream, const DeltaRuleArguments& d) {
  launch(for_type(d.format, []<class T>(T) { return recur_kernel<T>; }),
         dim3(ceil_div(d.value_dim, kWarp), d.value_heads, d.batch), kWarps * kWarp, 0, stream, d);
  launch(for_type(d.format, []<class T>(T) { return gated_norm_kernel<T>; }),
         dim3(d.batch * d.tokens, ceil_div(d.value_heads, kWarps)), kWarps * kWarp, 0, stream, d);
}

}  // namespace skv::cuda
