// Products with quantized weights. The codes go to the tensor cores exactly, and each group's sum is scaled.
#include "cuda/block_span.cuh"
#include "cuda/launch.cuh"
#include "cuda/layers.h"

namespace skv::cuda {
namespace {

// A span is the columns that four lanes load together. A step is those of two products, whose sum gets one scale.
constexpr int kSpan = 128, kStep = 32, kSpanSteps = kSpan / kStep;
constexpr int kWarps = 8, kRows = 16, kTileTokens = 8;

__device__ uint32_t word_of(const uint4* words, int index) {
  const uint4& four = words[index / 4];
  return index % 4 == 0 ? four.x : index % 4 == 1 ? four.y : index % 4 == 2 ? four.z : four.w;
}

// Two floats that bfloat16 holds exactly.
__device__ uint32_t bfloat16_pair(float low, float high) {
  return __byte_perm(__float_as_uint(low), __float_as_uint(high), 0x7632);
}

// Four columns' codes as bytes, each `centre` above its value. `Wide` ones use all eight bits.
template <bool Wide>
struct FourIntegers {
  uint32_t bytes;
  int centre;

  __device__ float value(int i) const {  // a byte in the low end of 2^23 is that much above it
    return __uint_as_float(__byte_perm(bytes, 0x4b000000u, 0x7440 + i)) - (0x1p23f + centre);
  }

  // Columns 2 * i and the next, in the 16-bit format X.
  template <Format X>
  __device__ uint32_t pair(int i) const {
    if constexpr (X == Format::BF16 && Wide) {  // bfloat16 has no room for a byte above a power of two
      return bfloat16_pair(value(2 * i), value(2 * i + 1));
    } else {
      using Pair = std::conditional_t<X == Format::FP16, __half2, __nv_bfloat162>;
      constexpr uint32_t kHigh = X == Format::FP16 ? 0x64 : 0x43;  // of 1,024, and of 128
      const uint32_t raised = __byte_perm(bytes, kHigh, 0x4140 + 0x0202 * i), zero = (kHigh << 8 | centre) * 0x10001u;
      const Pair values = __hsub2(reinterpret_cast<const Pair&>(raised), reinterpret_cast<const Pair&>(zero));
      return reinterpret_cast<const uint32_t&>(values);
    }
  }
};

// The same for codes that are E4M3 floats.
struct FourE4m3 {
  uint32_t bytes;

  __device__ float value(int i) const {
    return __half2float(__ushort_as_half(pair<Format::FP16>(i / 2) >> i % 2 * 16));
  }

  template <Format X>
  __device__ uint32_t pair(int i) const {
    if constexpr (X == Format::BF16) {
      return bfloat16_pair(value(2 * i), value(2 * i + 1));
    } else {
      const uint32_t high_bytes = __byte_perm(bytes, 0, 0x1404 + 0x2020 * i);
      return (high_bytes & 0x80008000u) | (high_bytes & 0x7f007f00u) >> 1;
    }
  }
};

// What lane t of four holds of one span of a row: of each step, columns 4t to 4t + 3, and those 16 further on.
template <class F>
struct OrderedSpan {
  static_assert(F::kTraits.block == kStep && F::kTraits.group == kStep, "PackedMatrix's order has a block a step");
  static constexpr int kBytes = kSpanSteps * F::kTraits.code_bytes, kAllBytes = kSpanSteps * F::kTraits.bytes;
  static constexpr bool kHasZeros = F::kTraits.bytes > F::kTraits.code_bytes + F::kTraits.scale_bytes;
  static constexpr int kColumns = kSpan, kAhead = 256 / kBytes;
  static constexpr bool kHasOffsets = false;
  using Scales = std::conditional_t<F::kTraits.scale_bytes == 4, float4, uint2>;

  uint4 words[kBytes / 64];
  Scales scales;
  uint2 zeros;

  // The GPU's reader for the decoders of base/weight_formats.h. It reads one half of a step. A block's fields lie apart
  // here, so an offset only tells the scale, which comes first, from the zero point.
  struct Reader {
    const OrderedSpan& span;
    int step, half;

    __device__ __half f16(int at) const {
      const uint2 four = at == 0 ? span.scales : span.zeros;
      return __ushort_as_half((step < 2 ? four.x : four.y) >> step % 2 * 16);
    }

    __device__ float f32(int) const {
      return step == 0 ? span.scales.x : step == 1 ? span.scales.y : step == 2 ? span.scales.z : span.scales.w;
    }

    __device__ FourIntegers<true> int8(int) const { return {word_of(span.words, 2 * step + half) ^ 0x80808080u, 128}; }
    __device__ FourIntegers<false> nibbles(int) const {
      return {word_of(span.words, step) >> 4 * half & 0x0f0f0f0fu, 8};
    }
    __device__ FourIntegers<false> nibbles(int at, __half zero) const {
      return {nibbles(at).bytes, __half2int_rn(zero)};
    }

    __device__ FourIntegers<false> doubled_e2m1(int at) const {
      const uint32_t codes = nibbles(at).bytes;
      const uint32_t picks = __byte_perm(codes | codes >> 4, 0, 0x4420);  // the four side by side, to look them up
      const uint32_t positive = __byte_perm(0x13121110u, 0x1c181614u, picks & 0x7777);
      return {__byte_perm(positive, 0x20202020u - positive, 0x3210 | (picks & 0x8888) >> 1), 16};
    }

    __device__ FourE4m3 e4m3_over_256(int) const { return {word_of(span.words, 2 * step + half)}; }
  };

  __device__ void load(const PackedMatrix& matrix, int64_t row, int span, int t, int) {
    const int spans = ceil_div(matrix.columns, kSpan);
    const uint8_t* data = matrix.data + row * round_up(spans * kAllBytes, 32);
#pragma unroll
    for (int i = 0; i < kBytes / 64; ++i)
      words[i] = __ldcs(reinterpret_cast<const uint4*>(data + span * kBytes) + 4 * i + t);
    scales = __ldg(reinterpret_cast<const Scales*>(data + spans * kBytes) + span);
    if (kHasZeros) zeros = __ldg(reinterpret_cast<const uint2*>(data + spans * kBytes) + spans + span);
  }

  __device__ void await() const {}
  __device__ auto codes(int step, int half) const { return F::codes(Reader{*this, step, half}); }
  __device__ float scale(int step, int) const { return static_cast<float>(F::scale(Reader{*this, step, 0})); }
};

// The same for a format whose blocks stay as they are.
template <class F>
struct BlockSpan : StagedBlocks<F> {
  static constexpr int kAhead = 1;
  static constexpr bool kHasOffsets = HasOffsets<F, BlockReader<F>>;

  // A lane holds at most two spans at a time, and `which` tells them apart.
  __device__ void load(const PackedMatrix& matrix, int64_t row, int span, int t, int which) {
    __shared__ uint4 chunks[2][kWarps * kWarp / 4][StagedBlocks<F>::kChunks];
    this->fetch(matrix, row, span, t, chunks[which][threadIdx.x / 4]);
  }

  __device__ auto codes(int step, int half) const {
    constexpr bool kSigned = F::kTraits.zero == kSignedCodes;
    const uint32_t bytes = F::codes(this->at(step * kStep + half * kStep / 2, threadIdx.x % 4 * 4));
    return FourIntegers<kSigned>{kSigned ? bytes ^ 0x80808080u : bytes, F::kTraits.zero};
  }

  __device__ float scale(int step, int half) const { return F::scale(group(step, half)); }
  __device__ float offset(int step, int half) const { return F::offset(group(step, half)); }

  __device__ BlockReader<F> group(int step, int half) const {
    return this->at(step * kStep + (F::kTraits.group < kStep ? half * kStep / 2 : 0));
  }
};

template <class F>
using Span = std::conditional_t<F::kTraits.ggml, BlockSpan<F>, OrderedSpan<F>>;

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
template <class F, Format X, int Tiles>
__device__ void add_span(const Span<F> (&rows)[2], const uint16_t* x, int tokens, int columns, int span,
                         float (&sums)[Tiles][4]) {
  const int r = threadIdx.x % kWarp / 4, t = threadIdx.x % 4;
  constexpr int kColumns = Span<F>::kColumns, kHalves = F::kTraits.group / (kStep / 2);
  constexpr uint32_t kOnes = X == Format::FP16 ? 0x3c003c00u : 0x3f803f80u;
  // Unrolling makes a decoder's places constants, and takes long to compile. Several tiles share the cost of finding
  // them.
  constexpr int kGroups = kColumns / F::kTraits.group, kUnrolled = F::kTraits.ggml && Tiles > 1 ? 2 / kHalves : kGroups;
  rows[0].await();
#pragma unroll kUnrolled
  for (int group = 0; group < kGroups; ++group) {
    const int step = group * kHalves / 2, first_half = group * kHalves % 2;
    // Blocks that stay as they are have no padding.
    if (F::kTraits.ggml && F::kTraits.block < kColumns && span * kColumns + step * kStep >= columns) break;
    float dots[Tiles][4] = {}, totals[Tiles][4] = {};  // the latter are the tokens' own sums, for the offsets
#pragma unroll
    for (int half = first_half; half < first_half + kHalves; ++half) {
      const auto upper = rows[0].codes(step, half), lower = rows[1].codes(step, half);
      const uint32_t a[4] = {upper.template pair<X>(0), lower.template pair<X>(0), upper.template pair<X>(1),
                             lower.template pair<X>(1)};
      const int column = span * kColumns + step * kStep + half * kStep / 2 + 4 * t;
#pragma unroll
      for (int tile = 0; tile < Tiles; ++tile) {
        const int token = tile * kTileTokens + r;
        const bool real = token < tokens && (F::kTraits.ggml || column < columns);
        const uint2 b = real ? *reinterpret_cast<const uint2*>(x + token * columns + column) : uint2{};
        multiply_add<X>(dots[tile], a, b);
        if constexpr (Span<F>::kHasOffsets) multiply_add<X>(totals[tile], {kOnes, kOnes, kOnes, kOnes}, b);
      }
    }
#pragma unroll
    for (int i = 0; i < 4 * Tiles; ++i) {
      sums[i / 4][i % 4] += rows[i % 4 / 2].scale(step, first_half) * dots[i / 4][i % 4];
      if constexpr (Span<F>::kHasOffsets) {
        sums[i / 4][i % 4] += rows[i % 4 / 2].offset(step, first_half) * totals[i / 4][i % 4];
      }
    }
  }
}

// A thread block takes 16 rows, and its warps take their spans in turn, several loads ahead. With `experts`, the
// grid has a row of thread blocks for each token.
template <class F, Format X, int Tiles>
__global__ void __launch_bounds__(kWarps* kWarp)
    multiply_kernel(const PackedMatrix matrix, const uint16_t* x, int tokens, uint16_t* out, const int64_t* experts) {
  constexpr int kAhead = Span<F>::kAhead;
  __shared__ float partial[kWarps][Tiles * kTileTokens][kRows + 1];
  const int warp = threadIdx.x / kWarp, r = threadIdx.x % kWarp / 4, t = threadIdx.x % 4;
  const int spans = ceil_div(matrix.columns, Span<F>::kColumns), first_row = blockIdx.x * kRows;
  if (experts) await_earlier_kernels();
  const int64_t skipped = experts ? experts[blockIdx.y] * matrix.rows : 0;
  x += int64_t{blockIdx.y} * matrix.columns, out += int64_t{blockIdx.y} * matrix.rows;
  Span<F> held[kAhead][2];
  const auto load = [&](Span<F>(&rows)[2], int span) {
    for (int i = 0; span < spans && i < 2; ++i)
      rows[i].load(matrix, skipped + min(first_row + r + 8 * i, matrix.rows - 1), span, t, i);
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
template <class F, class T>
__global__ void unpack_kernel(const PackedMatrix matrix, T* values) {
  struct alignas(4 * sizeof(T)) Four {
    T of[4];
  };
  constexpr int kColumns = Span<F>::kColumns;
  const int spans = ceil_div(matrix.columns, kColumns), t = threadIdx.x % 4;
  const int64_t index = (int64_t{blockIdx.x} * blockDim.x + threadIdx.x) / 4, row = index / spans;
  if (row >= matrix.rows) return;
  Span<F> own;
  own.load(matrix, row, index % spans, t, 0);
  own.await();
  constexpr int kUnrolled = F::kTraits.ggml ? 2 : 2 * kColumns / kStep;
#pragma unroll kUnrolled
  for (int i = 0; i < 2 * kColumns / kStep; ++i) {
    const int column = index % spans * kColumns + i * kStep / 2 + 4 * t;
    Four four;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      float value = own.codes(i / 2, i % 2).value(j) * own.scale(i / 2, i % 2);
      if constexpr (Span<F>::kHasOffsets) value += own.offset(i / 2, i % 2);
      four.of[j] = T(value);
    }
    if (column < matrix.columns) *reinterpret_cast<Four*>(values + row * matrix.columns + column) = four;
  }
}

template <class F, Format X>
auto multiply_kernel_for(int tokens) {
  static_assert(kMaxMultiplied == 4 * kTileTokens);
  return tokens <= 8 ? multiply_kernel<F, X, 1> : tokens <= 16 ? multiply_kernel<F, X, 2> : multiply_kernel<F, X, 4>;
}

// Returns pick(the format's struct), which is a kernel.
template <class Pick>
auto kernel_for(WeightFormat format, Pick pick) {
  decltype(pick(weights::Q8_0{})) kernel = nullptr;
  WeightFormats::visit(format, [&]<class F>(F own) {
    if constexpr (F::kTraits.ggml ? kIsStaged<F> : F::kTraits.group > 0) kernel = pick(own);
  });
  if (!kernel) throw std::invalid_argument(std::string("a GPU keeps no packed weights in ") + traits_of(format).name);
  return kernel;
}

template <class T>
void unpack_to(cudaStream_t stream, const PackedMatrix& matrix, void* values) {
  constexpr int kThreads = kWarps * kWarp;
  const auto kernel = kernel_for(matrix.format, [&]<class F>(F) { return unpack_kernel<F, T>; });
  const int span = traits_of(matrix.format).ggml ? kStagedColumns : kSpan;
  const int64_t threads = 4 * ceil_div(matrix.columns, span) * matrix.rows;
  kernel<<<ceil_div(threads, kThreads), kThreads, 0, stream>>>(matrix, static_cast<T*>(values));
  check(cudaGetLastError(), "unpacking weights");
}

}  // namespace

void multiply(Stream stream, const PackedMatrix& matrix, const void* x, int tokens, void* out, Format format,
              const int64_t* experts) {
  const int together = experts ? 1 : tokens;
  const auto kernel = kernel_for(matrix.format, [&]<class F>(F) {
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
