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

// A token as the recurrence reads it, and its output.
struct alignas(16) Token {
  float q[kMaxDeltaDim], k[kMaxDeltaDim], v[kWarp], out[kWarp], decay, beta, overlap;  // the last is q times k
};

// Sums each value over so many neighbouring lanes. They go together, since a shuffle takes long to arrive.
template <int Lanes, int Count>
__device__ void sum_over_lanes(float (&values)[Count]) {
#pragma unroll
  for (int step = Lanes / 2; step > 0; step /= 2) {
#pragma unroll
    for (float& x : values) x += __shfl_xor_sync(kAllLanes, x, step);
  }
}

// A lane's part of a warp's tokens, as they are stored. Places past an edge repeat the last.
template <class T>
struct Inputs {
  T q[kWarpTokens][kLaneValues], k[kWarpTokens][kLaneValues], v[kWarpTokens];
  T a, b;  // of token lane % kWarpTokens

  __device__ void load(const DeltaRuleArguments& d, int first, int head, int column) {
    const auto row = [&](int token) { return int64_t{blockIdx.z} * d.tokens + min(first + token, d.tokens - 1); };
#pragma unroll
    for (int token = 0; token < kWarpTokens; ++token) {
      const T* mixed = static_cast<const T*>(d.convolved) + row(token) * d.channels();
#pragma unroll
      for (int i = 0; i < kLaneValues; ++i) {
        const int channel = min(i * kWarp + static_cast<int>(threadIdx.x % kWarp), d.key_dim - 1);
        q[token][i] = mixed[d.q_channel(head) + channel], k[token][i] = mixed[d.k_channel(head) + channel];
      }
      v[token] = mixed[d.v_channel(head) + min(column, d.value_dim - 1)];
    }
    a = static_cast<const T*>(d.a.data)[row(threadIdx.x % kWarpTokens) * d.a.stride + head];
    b = static_cast<const T*>(d.b.data)[row(threadIdx.x % kWarpTokens) * d.b.stride + head];
  }

  __device__ void prepare(int key_dim, float a_log, float bias, Token* tokens) const {
    const int lane = threadIdx.x % kWarp;
    const auto real = [&](const T* values, int i) { return i * kWarp + lane < key_dim ? float(values[i]) : 0.f; };
    float sums[3 * kWarpTokens] = {};
#pragma unroll
    for (int i = 0; i < kWarpTokens * kLaneValues; ++i) {
      const int token = i / kLaneValues;
      const float query = real(q[token], i % kLaneValues), key = real(k[token], i % kLaneValues);
      sums[3 * token] += query * query, sums[3 * token + 1] += key * key, sums[3 * token + 2] += query * key;
    }
    sum_over_lanes<kWarp>(sums);
#pragma unroll
    for (int token = 0; token < kWarpTokens; ++token) {
      const float q_factor = unit_factor(sums[3 * token]) * rsqrtf(key_dim),
                  k_factor = unit_factor(sums[3 * token + 1]);
      Token& own = tokens[token];
#pragma unroll
      for (int i = 0; i < kLaneValues; ++i) {
        own.q[i * kWarp + lane] = q_factor * real(q[token], i), own.k[i * kWarp + lane] = k_factor * real(k[token], i);
      }
      own.v[lane] = v[token], own.overlap = sums[3 * token + 2] * q_factor * k_factor;
    }
    tokens[lane % kWarpTokens].decay = decay_of(a_log, float(a) + bias), tokens[lane % kWarpTokens].beta = sigmoid(b);
  }
};

// A thread's rows come in fours, so that its lanes read a query or a key in whole lines.
__device__ int own_row(int i) { return (i / 4 * kRowLanes + threadIdx.x % kRowLanes) * 4 + i % 4; }

__device__ void read_own(const float* values, float (&own)[kOwnRows]) {
#pragma unroll
  for (int i = 0; i < kOwnRows; i += 4) {
    const float4 four = *reinterpret_cast<const float4*>(values + own_row(i));
    own[i] = four.x, own[i + 1] = four.y, own[i + 2] = four.z, own[i + 3] = four.w;
  }
}

// The query reads the state as it was, and the token's own part is added, so that no sum waits for another.
__device__ void take(Token& token, int first_column, float (&state)[kOwnColumns][kOwnRows]) {
  float q[kOwnRows], k[kOwnRows], v[kOwnColumns], dots[2 * kOwnColumns] = {};
  read_own(token.k, k), read_own(token.q, q);
  const float decay = token.decay, beta = token.beta, overlap = token.overlap;
#pragma unroll
  for (int c = 0; c < kOwnColumns; ++c) {
    v[c] = token.v[first_column + c];
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      state[c][i] *= decay;
      dots[2 * c] += k[i] * state[c][i], dots[2 * c + 1] += q[i] * state[c][i];
    }
  }
  sum_over_lanes<kRowLanes>(dots);
#pragma unroll
  for (int c = 0; c < kOwnColumns; ++c) {
    const float delta = (v[c] - dots[2 * c]) * beta;
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) state[c][i] += k[i] * delta;
    token.out[first_column + c] = dots[2 * c + 1] + overlap * delta;
  }
}

// The grid is: stretches of columns, value heads, sequences. Rows past the state's edge hold zeros.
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
  Inputs<T> inputs;
  await_earlier_kernels();
  inputs.load(d, prepared, head, column);
  for_state([&](float& x, int64_t at) { x = load_value(d.state, d.state_format, at); });
  const float a_log = load_value(d.a_log, d.format, head), bias = load_value(d.dt_bias, d.format, head);
  for (int first = 0; first < d.tokens; first += kTileTokens) {
    inputs.prepare(d.key_dim, a_log, bias, tile + prepared);
    __syncthreads();
    inputs.load(d, first + kTileTokens + prepared, head, column);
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
  float values[kLaneValues], factors[kLaneValues], squares = 0;
#pragma unroll
  for (int i = 0; i < kLaneValues; ++i) {
    const int column = i * kWarp + threadIdx.x % kWarp, real = min(column, d.value_dim - 1);
    const float gate = gates[real];
    values[i] = column == real ? float(out[column]) : 0;
    squares += values[i] * values[i];
    factors[i] = float(static_cast<const T*>(d.norm_weight)[real]) * gate * sigmoid(gate);
  }
  const float factor = rsqrtf(warp_sum(squares) / d.value_dim + d.epsilon);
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
