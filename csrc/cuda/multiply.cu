// Products with quantized weights. The codes go to the tensor cores exactly, and each group's sum is scaled.
#include "cuda/block_span.cuh"
#include "cuda/launch.cuh"
#include "cuda/layers.h"

namespace skv::cuda {
namespace {

// A span is the columns that four lanes load together. A step is those of two products, whose sum gets one scale.
constexpr int kSpan = 128, kStep = 32, kSpanSteps = kSpan / kStep;
constexpr int kWarps = 8, kRows = 16, kTileTokens = 8;
// Spans of blocks that a warp has in shared memory, or on their way there.
constexpr int kStages = 2;
// The warps that share 16 rows of blocks. With more, an H100 needs a second wave for 5,120 rows; with fewer it idles.
constexpr int kBlockWarps = 5;
template <class F>
constexpr int kWarpsOf = F::kTraits.ggml ? kBlockWarps : kWarps;

__device__ uint32_t word_of(const uint4* words, int index) {
  const uint4& four = words[index / 4];
  return index % 4 == 0 ? four.x : index % 4 == 1 ? four.y : index % 4 == 2 ? four.z : four.w;
}

// Two floats that bfloat16 holds exactly.
__device__ uint32_t bfloat16_pair(float low, float high) {
  return __byte_perm(__float_as_uint(low), __float_as_uint(high), 0x7632);
}

// Four columns' codes as bytes, each `centre` above its value.
struct FourIntegers {
  uint32_t bytes;
  int centre;

  __device__ float value(int i) const {  // a byte in the low end of 2^23 is that much above it
    return __uint_as_float(__byte_perm(bytes, 0x4b000000u, 0x7440 + i)) - (0x1p23f + centre);
  }

  // A byte in the low end of a 16-bit float counts that format's smallest steps. The largest power of two lifts it
  // exactly, to this many times its value.
  template <Format X>
  static constexpr float kUnit = X == Format::FP16 ? 0x1p-9f : 0x1p-6f;

  // Columns 2 * i and the next, in the 16-bit format X, times kUnit.
  template <Format X>
  __device__ uint32_t pair(int i) const {
    using Pair = std::conditional_t<X == Format::FP16, __half2, __nv_bfloat162>;
    const auto as_pair = [](const uint32_t& bits) { return reinterpret_cast<const Pair&>(bits); };
    const Pair lift = as_pair(X == Format::FP16 ? 0x78007800u : 0x7f007f00u);
    const Pair zero = __hmul2(as_pair((0x8000u | centre) * 0x10001u), lift);
    const Pair values = __hfma2(as_pair(__byte_perm(bytes, 0, 0x4140 + 0x0202 * i)), lift, zero);
    return reinterpret_cast<const uint32_t&>(values);
  }
};

// The same for codes that are E4M3 floats.
struct FourE4m3 {
  uint32_t bytes;

  template <Format X>
  static constexpr float kUnit = 1;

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
  static constexpr int kColumns = kSpan, kAhead = 256 / kBytes, kLaneColumns = 4, kHalfColumns = kStep / 2;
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

    __device__ FourIntegers int8(int) const { return {word_of(span.words, 2 * step + half) ^ 0x80808080u, 128}; }
    __device__ FourIntegers nibbles(int) const { return {word_of(span.words, step) >> 4 * half & 0x0f0f0f0fu, 8}; }
    __device__ FourIntegers nibbles(int at, __half zero) const { return {nibbles(at).bytes, __half2int_rn(zero)}; }

    __device__ FourIntegers doubled_e2m1(int at) const {
      const uint32_t codes = nibbles(at).bytes;
      const uint32_t picks = __byte_perm(codes | codes >> 4, 0, 0x4420);  // the four side by side, to look them up
      const uint32_t positive = __byte_perm(0x13121110u, 0x1c181614u, picks & 0x7777);
      return {__byte_perm(positive, 0x20202020u - positive, 0x3210 | (picks & 0x8888) >> 1), 16};
    }

    __device__ FourE4m3 e4m3_over_256(int) const { return {word_of(span.words, 2 * step + half)}; }
  };

  __device__ void load(const PackedMatrix& matrix, int64_t row, int span, int t) {
    const int spans = ceil_div(matrix.columns, kSpan);
    const uint8_t* data = matrix.data + row * round_up(spans * kAllBytes, 32);
#pragma unroll
    for (int i = 0; i < kBytes / 64; ++i)
      words[i] = __ldcs(reinterpret_cast<const uint4*>(data + span * kBytes) + 4 * i + t);
    scales = __ldg(reinterpret_cast<const Scales*>(data + spans * kBytes) + span);
    if (kHasZeros) zeros = __ldg(reinterpret_cast<const uint2*>(data + spans * kBytes) + spans + span);
  }

  __device__ auto codes(int step, int half) const { return F::codes(Reader{*this, step, half}); }
  __device__ float scale(int step, int) const { return static_cast<float>(F::scale(Reader{*this, step, 0})); }
};

// The same for a format whose blocks stay as they are.
template <class F>
struct BlockSpan : StagedBlocks<F> {
  static constexpr bool kHasOffsets = HasOffsets<F, BlockReader<F>>;

  __device__ auto codes(int step, int half) const {
    constexpr bool kSigned = F::kTraits.zero == kSignedCodes;
    const uint32_t bytes = StagedBlocks<F>::codes(step, half, threadIdx.x % 4);
    return FourIntegers{kSigned ? bytes ^ 0x80808080u : bytes, F::kTraits.zero};
  }

  __device__ float scale(int step, int half) const { return F::scale(this->group(step, half)); }
  __device__ float offset(int step, int half) const { return F::offset(this->group(step, half)); }
};

// Where lane t's four columns of a step's half start in a span.
template <class S>
__device__ int column_of(int step, int half, int t) {
  return step * kStep + half * S::kHalfColumns + t * S::kLaneColumns;
}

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

// Reads a token's four values for a half of a step. Neighbouring halves share one load.
template <class S>
__device__ uint2 four_of(const uint16_t* x, int half) {
  if constexpr (S::kHalfColumns > 4) return *reinterpret_cast<const uint2*>(x);
  const uint4 eight = *reinterpret_cast<const uint4*>(x - 4 * half);
  return half ? uint2{eight.z, eight.w} : uint2{eight.x, eight.y};
}

// Adds one span of rows r and r + 8, for lane 4 * r + t. It brings its first column of each tile's token r, as `x`. Its
// sums are those rows' with tokens 2 * t and the next, times the codes' kUnit.
template <class F, Format X, int Tiles>
__device__ void add_span(const Span<F> (&rows)[2], const uint16_t* const (&x)[Tiles], int columns, int span,
                         float (&sums)[Tiles][4]) {
  constexpr int kColumns = Span<F>::kColumns, kHalves = F::kTraits.group / (kStep / 2);
  constexpr uint32_t kUnits = X == Format::FP16 ? 0x18001800u : 0x3c803c80u;  // FourIntegers::kUnit, twice
  // Unrolling makes a decoder's places constants, and takes long to compile. Several tiles share the cost of finding
  // them.
  constexpr int kGroups = kColumns / F::kTraits.group, kUnrolled = F::kTraits.ggml && Tiles > 1 ? 2 / kHalves : kGroups;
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
      const int column = column_of<Span<F>>(step, half, 0);
#pragma unroll
      for (int tile = 0; tile < Tiles; ++tile) {
        const bool real = F::kTraits.ggml || span * kColumns + column < columns;
        const uint2 b = real ? four_of<Span<F>>(x[tile] + span * kColumns + column, half) : uint2{};
        multiply_add<X>(dots[tile], a, b);
        if constexpr (Span<F>::kHasOffsets) multiply_add<X>(totals[tile], {kUnits, kUnits, kUnits, kUnits}, b);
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

// These two call add(spans of two rows, their index) for a warp's share of the rows' spans, several loads ahead. No
// kernel of a step writes weights, so the first loads do not wait for the earlier ones.
template <class F, class Add>
  requires(!F::kTraits.ggml)
__device__ void for_spans(const PackedMatrix& matrix, const int64_t (&rows)[2], Add add) {
  constexpr int kAhead = Span<F>::kAhead;
  const int warp = threadIdx.x / kWarp, spans = ceil_div(matrix.columns, kSpan);
  Span<F> held[kAhead][2];
  const auto load = [&](Span<F>(&pair)[2], int span) {
    for (int i = 0; span < spans && i < 2; ++i) pair[i].load(matrix, rows[i], span, threadIdx.x % 4);
  };
#pragma unroll
  for (int i = 0; i < kAhead; ++i) load(held[i], warp + i * kWarps);
  await_earlier_kernels();
  for (int first = warp; first < spans; first += kAhead * kWarps) {
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      const int span = first + i * kWarps;
      if (span < spans) add(held[i], span);
      load(held[i], span + kAhead * kWarps);
    }
  }
}

// A thread block's shared memory: any grid, whose scattered reads would be slow from the cache, and then the stages.
template <class F>
constexpr int kStagedChunks = kGridWords<F> / 4 + kBlockWarps * kStages * kRows * StagedBlocks<F>::kChunks;

template <class F, class Add>
  requires(F::kTraits.ggml)
__device__ void for_spans(const PackedMatrix& matrix, const int64_t (&rows)[2], Add add) {
  extern __shared__ uint4 staged[];
  constexpr int kChunks = Span<F>::kChunks, kGrid = kGridWords<F> / 4;
  const int warp = threadIdx.x / kWarp, spans = ceil_div(matrix.columns, kStagedColumns);
  const int bytes = Span<F>::row_bytes(matrix),
            own = kGrid + (warp * kStages * kRows + threadIdx.x % kWarp / 4) * kChunks;
  const uint8_t* const data[2] = {matrix.data + rows[0] * bytes, matrix.data + rows[1] * bytes};
  const auto load = [&](Span<F>(&pair)[2], int span, int stage) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      pair[i].blocks =
          Span<F>::fetch(data[i], bytes, span, threadIdx.x % 4, staged + own + (stage * kRows + 8 * i) * kChunks);
      pair[i].grid = reinterpret_cast<const uint32_t*>(staged);
    }
    __pipeline_commit();
  };
  Span<F> current[2], next[2];
  load(current, warp, 0), load(next, warp + kBlockWarps, 1);
  for (int i = threadIdx.x; i < kGrid; i += blockDim.x)
    staged[i] = __ldg(reinterpret_cast<const uint4*>(matrix.grid) + i);
  if (kGrid > 0) __syncthreads();
  await_earlier_kernels();
#pragma unroll 1
  for (int span = warp, stage = 0; span < spans; span += kBlockWarps, stage ^= 1) {
    __pipeline_wait_prior(kStages - 1);
    __syncwarp();
    add(current, span);
    __syncwarp();
    current[0] = next[0], current[1] = next[1];
    load(next, span + kStages * kBlockWarps, stage);
  }
}

// A thread block takes 16 rows, and its warps take their spans in turn. With `experts`, the grid has a row of thread
// blocks for each token.
template <class F, Format X, int Tiles>
__global__ void __launch_bounds__(kWarpsOf<F>* kWarp, F::kTraits.ggml ? 3 : 0)
    multiply_kernel(const PackedMatrix matrix, const uint16_t* x, int tokens, uint16_t* out, const int64_t* experts) {
  __shared__ float partial[kWarpsOf<F>][Tiles * kTileTokens][kRows + 1];
  const int warp = threadIdx.x / kWarp, r = threadIdx.x % kWarp / 4, t = threadIdx.x % 4,
            first_row = blockIdx.x * kRows;
  if (experts) await_earlier_kernels();
  const int64_t skipped = experts ? experts[blockIdx.y] * matrix.rows : 0;
  x += int64_t{blockIdx.y} * matrix.columns, out += int64_t{blockIdx.y} * matrix.rows;
  // Rows and tokens past the last repeat it, and their sums are dropped.
  const int64_t rows[2] = {skipped + min(first_row + r, matrix.rows - 1),
                           skipped + min(first_row + r + 8, matrix.rows - 1)};
  const uint16_t* own[Tiles];
#pragma unroll
  for (int tile = 0; tile < Tiles; ++tile) {
    own[tile] = x + min(tile * kTileTokens + r, tokens - 1) * matrix.columns + column_of<Span<F>>(0, 0, t);
  }
  float sums[Tiles][4] = {};
  for_spans<F>(matrix, rows,
               [&](const Span<F>(&pair)[2], int span) { add_span<F, X>(pair, own, matrix.columns, span, sums); });
#pragma unroll
  for (int i = 0; i < 4 * Tiles; ++i)
    partial[warp][i / 4 * kTileTokens + 2 * t + i % 2][r + i % 4 / 2 * 8] = sums[i / 4][i % 4];
  __syncthreads();
  constexpr float kUnit = decltype(Span<F>{}.codes(0, 0))::template kUnit<X>;
  for (int i = threadIdx.x; i < tokens * kRows; i += blockDim.x) {
    float sum = 0;
    for (const auto& each : partial) sum += each[i / kRows][i % kRows];
    if (first_row + i % kRows < matrix.rows)
      store_value(out, X, int64_t{i / kRows} * matrix.rows + first_row + i % kRows, sum / kUnit);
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
  if constexpr (F::kTraits.ggml) {
    __shared__ uint4 chunks[kWarps * kWarp / 4][Span<F>::kChunks];
    const int bytes = own.row_bytes(matrix);
    own.blocks = own.fetch(matrix.data + row * bytes, bytes, index % spans, t, chunks[threadIdx.x / 4]);
    own.grid = matrix.grid;
    __pipeline_commit();
    __pipeline_wait_prior(0);
    __syncwarp(0xfu << threadIdx.x % kWarp / 4 * 4);
  } else {
    own.load(matrix, row, index % spans, t);
  }
  constexpr int kUnrolled = F::kTraits.ggml ? 2 : 2 * kColumns / kStep;
#pragma unroll kUnrolled
  for (int i = 0; i < 2 * kColumns / kStep; ++i) {
    const int column = index % spans * kColumns + column_of<Span<F>>(i / 2, i % 2, t);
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
  int warps = 0, shared = 0;
  const auto kernel = kernel_for(matrix.format, [&]<class F>(F) {
    warps = kWarpsOf<F>;
    if constexpr (F::kTraits.ggml) shared = kStagedChunks<F> * sizeof(uint4);
    return format == Format::FP16 ? multiply_kernel_for<F, Format::FP16>(together)
                                  : multiply_kernel_for<F, Format::BF16>(together);
  });
  if (shared > 0) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared),
          "asking for shared memory");
  }
  launch(kernel, dim3(ceil_div(matrix.rows, kRows), tokens / together), warps * kWarp, shared, stream_of(stream),
         matrix, static_cast<const uint16_t*>(x), together, static_cast<uint16_t*>(out), experts);
}

void unpack(Stream stream, const PackedMatrix& matrix, void* values, Format format) {
  const auto unpack = format == Format::FP32   ? unpack_to<float>
                      : format == Format::FP16 ? unpack_to<__half>
                                               : unpack_to<__nv_bfloat16>;
  unpack(stream_of(stream), matrix, values);
}

}  // namespace skv::cuda
