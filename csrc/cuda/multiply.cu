// Products with quantized weights. The codes go to the tensor cores exactly, and each group's sum is scaled.
#include "cuda/launch.cuh"
#include "cuda/layers.h"

namespace skv::cuda {
namespace {

constexpr int kSpan = 128, kSpanGroups = kSpan / kGroup;
constexpr int kWarps = 8, kRows = 16, kTileTokens = 8;

__device__ uint32_t word_of(const uint4* words, int index) {
  const uint4& four = words[index / 4];
  return index % 4 == 0 ? four.x : index % 4 == 1 ? four.y : index % 4 == 2 ? four.z : four.w;
}

// Two floats that bfloat16 holds exactly.
__device__ uint32_t bfloat16_pair(float low, float high) {
  return __byte_perm(__float_as_uint(low), __float_as_uint(high), 0x7632);
}

// What lane t of four holds of one span of a row: of each group, columns 4t to 4t + 3, and those 16 further on.
template <Format F>
struct Span {
  static constexpr int kBytes = kSpan * value_bits(F) / 8, kCentre = F == Format::Q8_0    ? 128
                                                                     : F == Format::MXFP4 ? 16
                                                                                          : 8;
  uint4 codes[kBytes / 64];
  uint2 scales, zeros;

  __device__ void load(const PackedMatrix& matrix, int64_t row, int span, int t) {
    const int spans = ceil_div(matrix.columns, kSpan);
    const uint8_t* data = matrix.data + row * round_up(spans * row_bytes(F, kSpan), 32);
#pragma unroll
    for (int i = 0; i < kBytes / 64; ++i)
      codes[i] = __ldcs(reinterpret_cast<const uint4*>(data + span * kBytes) + 4 * i + t);
    scales = __ldg(reinterpret_cast<const uint2*>(data + spans * kBytes) + span);
    if (F == Format::Q4_Z) zeros = __ldg(reinterpret_cast<const uint2*>(data + spans * kBytes) + spans + span);
  }

  // Four columns' codes as bytes, with the group's centre added.
  __device__ uint32_t bytes(int group, int half) const {
    const uint32_t word = word_of(codes, F == Format::Q8_0 ? 2 * group + half : group);
    if (F == Format::Q8_0) return word ^ 0x80808080u;
    const uint32_t nibbles = word >> 4 * half & 0x0f0f0f0fu;
    if (F != Format::MXFP4) return nibbles;
    const uint32_t picks = __byte_perm(nibbles | nibbles >> 4, 0, 0x4420);  // the four side by side, to look them up
    const uint32_t positive = __byte_perm(0x13121110u, 0x1c181614u, picks & 0x7777);
    return __byte_perm(positive, 0x20202020u - positive, 0x3210 | (picks & 0x8888) >> 1);
  }

  __device__ int centre(int group) const { return F == Format::Q4_Z ? __half2int_rn(of_group(zeros, group)) : kCentre; }

  __device__ float code(int group, int half, int i) const {  // a byte in the low end of 2^23 is that much above it
    return __uint_as_float(__byte_perm(bytes(group, half), 0x4b000000u, 0x7440 + i)) - (0x1p23f + centre(group));
  }

  // Columns 2 * i and the next of those four, in the 16-bit format X.
  template <Format X>
  __device__ uint32_t pair(int group, int half, int i) const {
    if constexpr (X == Format::BF16 && F == Format::Q8_0) {  // bfloat16 has no room for a byte above a power of two
      return bfloat16_pair(code(group, half, 2 * i), code(group, half, 2 * i + 1));
    } else {
      using Pair = std::conditional_t<X == Format::FP16, __half2, __nv_bfloat162>;
      constexpr uint32_t kHigh = X == Format::FP16 ? 0x64 : 0x43;  // of 1,024, and of 128
      const uint32_t raised = __byte_perm(bytes(group, half), kHigh, 0x4140 + 0x0202 * i),
                     zero = (kHigh << 8 | centre(group)) * 0x10001u;
      const Pair values = __hsub2(reinterpret_cast<const Pair&>(raised), reinterpret_cast<const Pair&>(zero));
      return reinterpret_cast<const uint32_t&>(values);
    }
  }

  __device__ float scale(int group) const { return __half2float(of_group(scales, group)); }

  static __device__ __half of_group(uint2 four, int group) {
    return __ushort_as_half((group < 2 ? four.x : four.y) >> group % 2 * 16);
  }
};

// The same for FP8, whose codes lie as Q8_0's do.
template <>
struct Span<Format::FP8> {
  uint4 codes[2];
  float4 scales;

  __device__ void load(const PackedMatrix& matrix, int64_t row, int span, int t) {
    const int spans = ceil_div(matrix.columns, kSpan);
    const uint8_t* data = matrix.data + row * round_up(spans * row_bytes(Format::FP8, kSpan), 32);
#pragma unroll
    for (int i = 0; i < 2; ++i) codes[i] = __ldcs(reinterpret_cast<const uint4*>(data + span * kSpan) + 4 * i + t);
    scales = __ldg(reinterpret_cast<const float4*>(data + spans * kSpan) + span);
  }

  template <Format X>
  __device__ uint32_t pair(int group, int half, int i) const {
    if constexpr (X == Format::BF16) {
      return bfloat16_pair(code(group, half, 2 * i), code(group, half, 2 * i + 1));
    } else {
      const uint32_t high_bytes = __byte_perm(word_of(codes, 2 * group + half), 0, 0x1404 + 0x2020 * i);
      return (high_bytes & 0x80008000u) | (high_bytes & 0x7f007f00u) >> 1;
    }
  }

  __device__ float code(int group, int half, int i) const {
    return __half2float(__ushort_as_half(pair<Format::FP16>(group, half, i / 2) >> i % 2 * 16));
  }

  __device__ float scale(int group) const {
    return group == 0 ? scales.x : group == 1 ? scales.y : group == 2 ? scales.z : scales.w;
  }
};

// sums += a b, of [16, 16] by [16, 8]. A lane's four columns of a meet the same four of b, so their order is free.
template <Format X>
__device__ void multiply_add(float (&sums)[4], const uint32_t (&a)[4], uint2 b) {
#define SKV_MMA(type)                                                        \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b.x), "r"(b.y))
  if constexpr (X == Format::FP16) {
    SKV_MMA("f16");
  } else {
    SKV_MMA("bf16");
  }
#undef SKV_MMA
}

// Adds one span of rows r and r + 8, for lane 4 * r + t. Its sums are those rows' with tokens 2 * t and the next.
template <Format F, Format X, int Tiles>
__device__ void add_span(const Span<F> (&rows)[2], const uint16_t* x, int tokens, int columns, int span,
                         float (&sums)[Tiles][4]) {
  const int r = threadIdx.x % kWarp / 4, t = threadIdx.x % 4;
#pragma unroll
  for (int group = 0; group < kSpanGroups; ++group) {
    float dots[Tiles][4] = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t a[4] = {rows[0].template pair<X>(group, half, 0), rows[1].template pair<X>(group, half, 0),
                             rows[0].template pair<X>(group, half, 1), rows[1].template pair<X>(group, half, 1)};
      const int column = span * kSpan + group * kGroup + half * kGroup / 2 + 4 * t;
#pragma unroll
      for (int tile = 0; tile < Tiles; ++tile) {
        const int token = tile * kTileTokens + r;
        const bool real = token < tokens && column < columns;
        multiply_add<X>(dots[tile], a, real ? *reinterpret_cast<const uint2*>(x + token * columns + column) : uint2{});
      }
    }
#pragma unroll
    for (int i = 0; i < 4 * Tiles; ++i) sums[i / 4][i % 4] += rows[i % 4 / 2].scale(group) * dots[i / 4][i % 4];
  }
}

// A thread block takes 16 rows, and its warps take their spans in turn, several loads ahead. With `experts`, the
// grid has a row of thread blocks for each token.
template <Format F, Format X, int Tiles>
__global__ void __launch_bounds__(kWarps* kWarp)
    multiply_kernel(const PackedMatrix matrix, const uint16_t* x, int tokens, uint16_t* out, const int64_t* experts) {
  constexpr int kAhead = value_bits(F) == 8 ? 2 : 4;
  __shared__ float partial[kWarps][Tiles * kTileTokens][kRows + 1];
  const int warp = threadIdx.x / kWarp, r = threadIdx.x % kWarp / 4, t = threadIdx.x % 4;
  const int spans = ceil_div(matrix.columns, kSpan), first_row = blockIdx.x * kRows;
  if (experts) await_earlier_kernels();
  const int64_t skipped = experts ? experts[blockIdx.y] * matrix.rows : 0;
  x += int64_t{blockIdx.y} * matrix.columns, out += int64_t{blockIdx.y} * matrix.rows;
  Span<F> held[kAhead][2];
  const auto load = [&](Span<F>(&rows)[2], int span) {
    for (int i = 0; span < spans && i < 2; ++i)
      rows[i].load(matrix, skipped + min(first_row + r + 8 * i, matrix.rows - 1), span, t);
  };
#pragma unroll
  for (int i = 0; i < kAhead; ++i) load(held[i], warp + i * kWarps);  // no kernel of a step writes weights
  await_earlier_kernels();
  float sums[Tiles][4] = {};
  for (int first = warp; first < spans; first += kAhead * kWarps) {
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      const int span = first + i * kWarps;
      if (span < spans) add_span<F, X>(held[i], x, tokens, matrix.columns, span, sums);
      load(held[i], span + kAhead * kWarps);
    }
  }
#pragma unroll
  for (int i = 0; i < 4 * Tiles; ++i)
    partial[warp][i / 4 * kTileTokens + 2 * t + i % 2][r + i % 4 / 2 * 8] = sums[i / 4][i % 4];
  __syncthreads();
  for (int i = threadIdx.x; i < tokens * kRows; i += blockDim.x) {
    float sum = 0;
    for (const auto& own : partial) sum += own[i / kRows][i % kRows];
    if (first_row + i % kRows < matrix.rows)
      store_value(out, X, int64_t{i / kRows} * matrix.rows + first_row + i % kRows, sum);
  }
}

// Four lanes take one span of a row.
template <Format F, class T>
__global__ void unpack_kernel(const PackedMatrix matrix, T* values) {
  struct alignas(4 * sizeof(T)) Four {
    T of[4];
  };
  const int spans = ceil_div(matrix.columns, kSpan), t = threadIdx.x % 4;
  const int64_t index = (int64_t{blockIdx.x} * blockDim.x + threadIdx.x) / 4, row = index / spans;
  if (row >= matrix.rows) return;
  Span<F> own;
  own.load(matrix, row, index % spans, t);
#pragma unroll
  for (int i = 0; i < 2 * kSpanGroups; ++i) {
    const int column = index % spans * kSpan + i * kGroup / 2 + 4 * t;
    Four four;
#pragma unroll
    for (int j = 0; j < 4; ++j) four.of[j] = T(own.code(i / 2, i % 2, j) * own.scale(i / 2));
    if (column < matrix.columns) *reinterpret_cast<Four*>(values + row * matrix.columns + column) = four;
  }
}

template <Format F, Format X>
auto multiply_kernel_for(int tokens) {
  static_assert(kMaxMultiplied == 4 * kTileTokens);
  return tokens <= 8 ? multiply_kernel<F, X, 1> : tokens <= 16 ? multiply_kernel<F, X, 2> : multiply_kernel<F, X, 4>;
}

// Calls pick.template operator()<format>().
template <class Pick>
auto for_weight_format(Format format, Pick pick) {
  switch (format) {
    case Format::Q8_0: return pick.template operator()<Format::Q8_0>();
    case Format::Q4_Z: return pick.template operator()<Format::Q4_Z>();
    case Format::MXFP4: return pick.template operator()<Format::MXFP4>();
    case Format::FP8: return pick.template operator()<Format::FP8>();
    default: return pick.template operator()<Format::Q4_0>();
  }
}

template <class T>
void unpack_to(cudaStream_t stream, const PackedMatrix& matrix, void* values) {
  constexpr int kThreads = 256;
  const auto kernel = for_weight_format(matrix.format, [&]<Format F>() { return unpack_kernel<F, T>; });
  const int64_t threads = 4 * ceil_div(matrix.columns, kSpan) * matrix.rows;
  kernel<<<ceil_div(threads, kThreads), kThreads, 0, stream>>>(matrix, static_cast<T*>(values));
  check(cudaGetLastError(), "unpacking weights");
}

}  // namespace

void multiply(Stream stream, const PackedMatrix& matrix, const void* x, int tokens, void* out, Format format,
              const int64_t* experts) {
  const int together = experts ? 1 : tokens;
  const auto kernel = for_weight_format(matrix.format, [&]<Format F>() {
    return format == Format::FP16 ? multiply_kernel_for<F, Format::FP16>(together)
                                  : multiply_kernel_for<F, Format::BF16>(together);
  });
  launch(kernel, dim3(ceil_div(matrix.rows, kRows), tokens / together), kWarps * kWarp, 0, stream_of(stream), matrix,
         static_cast<const uint16_t*>(x), together, static_cast<uint16_t*>(out), experts);
}

void unpack(Stream stream, const PackedMatrix& matrix, void* values, Format format) {
  const auto unpack = format == Format::FP32   ? unpack_to<float>
                      : format == Format::FP16 ? unpack_to<__half>
                                               : unpack_to<__nv_bfloat16>;
  unpack(stream_of(stream), matrix, values);
}

}  // namespace skv::cuda
