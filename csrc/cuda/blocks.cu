// A thread block takes one head's rows in one tile, and a warp one row at a time. The arithmetic is that of
// kernels/codec.h and select/sketch.cpp, with rounding made explicit where the bytes depend on it.
#include "cuda/blocks.h"

#include "base/sketch_layout.h"
#include "cuda/encode.cuh"
#include "cuda/hot.cuh"

namespace skv::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kWarp;

// The head and tile of one thread block, and where their bytes lie.
struct TilePlace {
  int head, first, count;  // `first` counts from the first block's start
  int64_t rows, mean;      // byte offsets in the image
};

__device__ TilePlace place_of(const Layout& layout) {
  const int head = blockIdx.y, first = layout.tile_position(blockIdx.x), token = first % layout.block_len;
  const int64_t block = first / layout.block_len * layout.block_bytes();
  return {head, first, layout.tile_end(first) - first, block + layout.row_offset(head, token),
          block + layout.mean_offset(head, token / kTile)};
}

__device__ float channel_mean(const Tensor& k, int first, int count, int head, int channel, int head_dim) {
  float sum = 0;
  for (int i = 0; i < count; ++i) sum += get(k, first + i, head, channel, head_dim);
  return sum / count;
}

__device__ void rotate(float (&x)[kRowRegisters], int dim) {
  const int span = dim & -dim, lane = threadIdx.x % kWarp;
  SKV_FOR_GROUPS (j, dim) {
    x[j] = __fmul_rn(x[j], 1.f / sqrtf(span));
    for (int step = 1; step < min(span, kWarp); step *= 2) {
      x[j] = __shfl_xor_sync(kAllLanes, x[j], step) + (lane & step ? -x[j] : x[j]);
    }
  }
#pragma unroll
  for (int step = 1; step < kRowRegisters; step *= 2) {
    SKV_FOR_GROUPS (j, dim) {
      if (step * kWarp >= span || j & step) continue;
      const float a = x[j], b = x[j | step];
      x[j] = a + b;
      x[j | step] = a - b;
    }
  }
}

__device__ float decode_value(const uint8_t* row, Format format, int dim, int channel) {
  if (channel >= dim) return 0;
  if (!is_quantized(format)) return load_value(row, format, channel);
  const uint8_t* group = row + channel / kGroup * row_bytes(format, kGroup);
  const int i = channel % kGroup, half = min(kGroup, dim - (channel - i)) / 2;
  const int code = format == Format::Q8_0 ? static_cast<int8_t>(group[2 + i])
                                          : (i < half ? group[2 + i] & 15 : group[2 + i - half] >> 4) - 8;
  return __fmul_rn(code, load_value(group, Format::FP16, 0));
}

__global__ void __launch_bounds__(kThreads) encode_kernel(Layout layout, Tensor k, Tensor v, uint8_t* image) {
  __shared__ float mean[kMaxDim];
  const TilePlace tile = place_of(layout);
  const int dim = layout.dim(), lane = threadIdx.x % kWarp;
  for (int c = threadIdx.x; c < kMaxDim; c += kThreads) {
    mean[c] = 0;
    if (!layout.transform || c >= dim) continue;
    store_value(image + tile.mean, Format::FP16, c,
                channel_mean(k, tile.first, tile.count, tile.head, c, layout.head_dim));
    mean[c] = load_value(image + tile.mean, Format::FP16, c);
  }
  __syncthreads();
  for (int i = threadIdx.x / kWarp; i < 2 * tile.count; i += kWarps) {
    const bool value = i % 2;
    float x[kRowRegisters] = {};
    SKV_FOR_GROUPS (j, dim) {
      const int c = j * kWarp + lane;
      x[j] = get(value ? v : k, tile.first + i / 2, tile.head, c, layout.head_dim) - (value ? 0 : mean[c]);
    }
    if (layout.transform) rotate(x, dim);
    encode_row(x, value ? layout.v_format : layout.k_format, dim,
               image + tile.rows + i / 2 * layout.pair_bytes() + (value ? layout.k_bytes() : 0));
  }
}

// A warp copies some bytes of a row.
__device__ void copy(uint8_t* to, const uint8_t* from, int bytes) {
  for (int i = threadIdx.x % kWarp; i < bytes / 2; i += kWarp) {
    reinterpret_cast<uint16_t*>(to)[i] = reinterpret_cast<const uint16_t*>(from)[i];
  }
}

// Copies stored rows to their homes among the hot rows. The image starts at position `first`.
__global__ void __launch_bounds__(kThreads)
    preload_kernel(Layout layout, const uint8_t* __restrict__ image, int first, int length, int32_t* buffer, int sets) {
  const TilePlace tile = place_of(layout);
  const HotRows hot(layout, buffer, sets);
  const HotRow parts = hot_row(layout);
  for (int i = threadIdx.x / kWarp; i < tile.count; i += kWarps) {
    const uint8_t* pair = image + tile.rows + i * layout.pair_bytes();
    uint8_t* row = hot.move_in(tile.head, first + tile.first + i);
    copy(row, pair, layout.k_bytes());
    copy(row + parts.value, pair + layout.k_bytes(), layout.pair_bytes() - layout.k_bytes());
    copy(row + parts.mean, image + tile.mean, parts.bytes - parts.mean);
  }
  if (blockIdx.x + blockIdx.y + threadIdx.x == 0) hot.cover(length);
}

// Clears the flag of each block that has a row which is not hot.
__global__ void __launch_bounds__(kTile) find_hot_kernel(Layout layout, int32_t* buffer, int sets, uint8_t* flags) {
  const TilePlace tile = place_of(layout);
  if (threadIdx.x < tile.count && !HotRows(layout, buffer, sets).peek(tile.head, tile.first + threadIdx.x)) {
    flags[tile.first / layout.block_len] = 0;
  }
}

// The reverse of preload_kernel. A tile's mean comes with its last row, since those of the sink may have none.
__global__ void __launch_bounds__(kThreads)
    copy_hot_kernel(Layout layout, int32_t* buffer, int sets, int first, uint8_t* __restrict__ image) {
  __shared__ const uint8_t* rows[kTile];
  const TilePlace tile = place_of(layout);
  const HotRow parts = hot_row(layout);
  if (threadIdx.x < tile.count)
    rows[threadIdx.x] = HotRows(layout, buffer, sets).peek(tile.head, first + tile.first + threadIdx.x);
  __syncthreads();
  for (int i = threadIdx.x / kWarp; i < tile.count; i += kWarps) {
    if (!rows[i]) continue;
    uint8_t* pair = image + tile.rows + i * layout.pair_bytes();
    copy(pair, rows[i], layout.k_bytes());
    copy(pair + layout.k_bytes(), rows[i] + parts.value, layout.pair_bytes() - layout.k_bytes());
    if (i == tile.count - 1) copy(image + tile.mean, rows[i] + parts.mean, parts.bytes - parts.mean);
  }
}

__global__ void __launch_bounds__(kThreads)
    decode_kernel(Layout layout, const uint8_t* __restrict__ image, Tensor k, Tensor v) {
  const TilePlace tile = place_of(layout);
  const int dim = layout.dim(), lane = threadIdx.x % kWarp;
  const bool value = threadIdx.x / kWarp % 2;  // half of the warps take keys
  const Tensor out = value ? v : k;
  const Format format = value ? layout.v_format : layout.k_format;
  const uint8_t* rows = image + tile.rows + (value ? layout.k_bytes() : 0);
  float mean[kRowRegisters] = {};
  SKV_FOR_GROUPS (j, dim) {
    if (layout.transform && !value) mean[j] = decode_value(image + tile.mean, Format::FP16, dim, j * kWarp + lane);
  }
  for (int i = threadIdx.x / kWarp / 2; i < tile.count; i += kWarps / 2) {
    float x[kRowRegisters] = {};
    SKV_FOR_GROUPS (j, dim) x[j] = decode_value(rows + i * layout.pair_bytes(), format, dim, j * kWarp + lane);
    if (layout.transform) rotate(x, dim);
    SKV_FOR_GROUPS (j, dim) put(out, tile.first + i, tile.head, j * kWarp + lane, layout.head_dim, x[j] + mean[j]);
  }
}

// Whether rows need no rotation, and can be read and written in aligned vectors.
bool plain(const Layout& layout, const Tensor& out) {
  const auto sizes = layout.head_dim | out.row_stride | out.head_stride;
  return !layout.transform && layout.k_format == layout.v_format && out.channel_stride == 1 && sizes % 4 == 0 &&
         reinterpret_cast<uintptr_t>(out.data) % sizeof(float4) == 0;
}

template <class Pair>
__device__ uint32_t bits_of(Pair pair) {
  uint32_t bits;
  memcpy(&bits, &pair, sizeof bits);
  return bits;
}

__device__ void put_four(const Tensor& t, int64_t index, float4 x) {
  if (t.format == Format::FP32) {
    reinterpret_cast<float4*>(t.data)[index / 4] = x;
  } else {
    const auto pair = [&](float a, float b) {
      return t.format == Format::FP16 ? bits_of(__floats2half2_rn(a, b)) : bits_of(__floats2bfloat162_rn(a, b));
    };
    reinterpret_cast<uint2*>(t.data)[index / 4] = {pair(x.x, x.y), pair(x.z, x.w)};
  }
}

// decode_kernel's result for `plain` rows, several times as fast.
template <Format F>
__global__ void __launch_bounds__(kThreads)
    decode_plain_kernel(Layout layout, const uint8_t* image, Tensor k, Tensor v) {
  const TilePlace tile = place_of(layout);
  const int warp = threadIdx.x / kWarp, dim = layout.dim(), pair_bytes = layout.pair_bytes();
  const Tensor out = warp % 2 ? v : k;
  const uint8_t* rows = image + tile.rows + warp % 2 * layout.k_bytes();
  for (int channel = threadIdx.x % kWarp * 4; channel < layout.head_dim; channel += kRound) {
#pragma unroll 4
    for (int i = warp / 2; i < tile.count; i += kWarps / 2) {
      put_four(out, index_of(out, tile.first + i, tile.head, channel),
               load_four<F>(rows + i * pair_bytes, channel, dim));
    }
  }
}

__global__ void __launch_bounds__(kMaxDim) sketch_kernel(Layout layout, Tensor k, int first_tile, uint8_t* sketch) {
  __shared__ float mean[kMaxDim], deviation[kMaxDim], step[kMaxDim];
  __shared__ uint16_t order[kMaxDim];
  const int dim = layout.dim(), width = sketch_width(layout.block_len), channels = sketch_channels(dim);
  const int index = first_tile + blockIdx.x, head = blockIdx.y, begin = layout.tile_position(index);
  const int first = begin - layout.tile_position(first_tile), count = layout.tile_end(begin) - begin, c = threadIdx.x;
  uint8_t* tile = sketch + (int64_t{index} * layout.kv_heads + head) * sketch_bytes(dim, width);
  if (c < dim) {
    const float limit = largest_value(Format::FP16);
    uint8_t* means = tile + sketch_mean_offset(dim, width);
    store_value(means, Format::FP16, c,
                fminf(fmaxf(channel_mean(k, first, count, head, c, layout.head_dim), -limit), limit));
    mean[c] = load_value(means, Format::FP16, c);
    float furthest = 0;
    for (int i = 0; i < count; ++i)
      furthest = fmaxf(furthest, fabsf(get(k, first + i, head, c, layout.head_dim) - mean[c]));
    deviation[c] = furthest;
  }
  __syncthreads();
  const int span = c / kSpanChannels;
  int slot = span * kSpanSlots;  // plus this channel's rank by deviation in its span
  for (int other = span * kSpanChannels; c < dim && other < min(dim, (span + 1) * kSpanChannels); ++other) {
    slot += deviation[other] != deviation[c] ? deviation[other] > deviation[c] : other < c;
  }
  if (c < dim && slot < min(channels, (span + 1) * kSpanSlots)) {
    tile[sketch_channel_offset(dim, width) + slot] = (order[slot] = c) % kSpanChannels;
    step[slot] = sketch_step(deviation[c]);
    store_value(tile + sketch_step_offset(dim, width), Format::BF16, slot, step[slot]);
  }
  __syncthreads();
  for (int word = threadIdx.x; word < channels / kSlotsPerWord * width; word += blockDim.x) {
    uint32_t codes = 0;
    for (int s = 0; word % width < count && s < kSlotsPerWord; ++s) {
      const int at = word / width * kSlotsPerWord + s;
      const float x = get(k, first + word % width, head, order[at], layout.head_dim) - mean[order[at]];
      codes |= static_cast<uint32_t>((x >= -step[at]) + (x >= 0) + (x > step[at])) << 2 * s;
    }
    reinterpret_cast<uint32_t*>(tile)[word] = codes;
  }
}

}  // namespace

void encode_blocks(Stream stream, const Layout& layout, const Tensor& k, const Tensor& v, int blocks, uint8_t* image) {
  encode_kernel<<<dim3(blocks * layout.tiles(), layout.kv_heads), kThreads, 0, stream_of(stream)>>>(layout, k, v,
                                                                                                    image);
  check(cudaGetLastError(), "encoding blocks");
}

void decode_blocks(Stream stream, const Layout& layout, const uint8_t* image, int blocks, const Tensor& k,
                   const Tensor& v) {
  const auto quick = for_format(layout.k_format, [&]<Format F>() { return decode_plain_kernel<F>; });
  const auto kernel = plain(layout, k) && plain(layout, v) ? quick : decode_kernel;
  kernel<<<dim3(blocks * layout.tiles(), layout.kv_heads), kThreads, 0, stream_of(stream)>>>(layout, image, k, v);
  check(cudaGetLastError(), "decoding blocks");
}

void preload_blocks(Stream stream, const Layout& layout, const uint8_t* image, int blocks, int first, int length,
                    int32_t* hot, int sets) {
  preload_kernel<<<dim3(blocks * layout.tiles(), layout.kv_heads), kThreads, 0, stream_of(stream)>>>(
      layout, image, first, length, hot, sets);
  check(cudaGetLastError(), "preloading hot rows");
}

void find_hot_blocks(Stream stream, const Layout& layout, int32_t* hot, int sets, int blocks, uint8_t* flags) {
  find_hot_kernel<<<dim3(blocks * layout.tiles(), layout.kv_heads), kTile, 0, stream_of(stream)>>>(layout, hot, sets,
                                                                                                   flags);
  check(cudaGetLastError(), "looking for hot blocks");
}

void copy_hot_blocks(Stream stream, const Layout& layout, int32_t* hot, int sets, int first, int blocks,
                     uint8_t* image) {
  copy_hot_kernel<<<dim3(blocks * layout.tiles(), layout.kv_heads), kThreads, 0, stream_of(stream)>>>(layout, hot, sets,
                                                                                                      first, image);
  check(cudaGetLastError(), "copying hot blocks");
}

void sketch_tiles(Stream stream, const Layout& layout, const Tensor& k, int first, int count, uint8_t* sketch) {
  sketch_kernel<<<dim3(count, layout.kv_heads), channel_threads(layout.dim()), 0, stream_of(stream)>>>(layout, k, first,
                                                                                                       sketch);
  check(cudaGetLastError(), "sketching keys");
}

}  // namespace skv::cuda
