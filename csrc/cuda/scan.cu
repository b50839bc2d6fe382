// Each token's estimated score per query head, as a level below its tile's best. It follows kernels/scan.h.
#include "cuda/mass.cuh"

namespace skv::cuda {
namespace {

// A tile's products are taken on the tensor cores, 32 tokens at a time. Lane 4 * r + w brings word w of tokens 4 * r
// to 4 * r + 3. The first two meet the heads in columns 0 to 3, and the others in 4 to 7, so that the lane ends with
// tokens 4 * r + w / 2 * 2 and the next, for heads w % 2 * 2 and the next.
constexpr int kStretches = kTile / kWarp;
// Codes are masked where they lie, which makes each four times the one before. The sums are scaled to keep up.
constexpr int kDotScale = 64;
constexpr int kNoToken = -(1 << 30);

__device__ void add_products(int (&dots)[4], uint4 codes, uint32_t mask, int weights) {
  const bool first = threadIdx.x % kWarp < kWarp / 2;
  asm("mma.sync.aligned.m16n8k32.row.col.s32.u8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+r"(dots[0]), "+r"(dots[1]), "+r"(dots[2]), "+r"(dots[3])
      : "r"(codes.x & mask), "r"(codes.y & mask), "r"(codes.z & mask), "r"(codes.w & mask), "r"(first ? weights : 0),
        "r"(first ? 0 : weights));
}

// Of a normal number. A division would also provide for subnormal ones, in several times the instructions.
__device__ float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// `Words` bounds the code words per token, which keeps a tile in registers.
template <int Words>
__global__ void __launch_bounds__(kScanWarps* kWarp) scan_kernel(const __grid_constant__ StepContext c) {
  await_earlier_kernels();
  constexpr int kSlotRounds = Words * kSlotsPerWord / kWarp, kMeanRounds = Words, kQuads = (Words + 3) / 4;
  __shared__ float4 columns[kMeanRounds * kWarp];         // the four heads' queries, per channel
  __shared__ int4 weights[kScanWarps][Words][kHeadTile];  // byte b of component j is for slot 4 * b + j
  const Layout& layout = c.config.layout;
  if (blockIdx.x == scan_parts(layout)) {  // a spare thread block rings, so that no other waits for the bus
    if (blockIdx.y + blockIdx.z + threadIdx.x > 0) return;
    return ring_doorbell(c);
  }
  const HeadTile own(c);
  const int b = blockIdx.z, kv_head = own.kv_head, first_head = own.first, heads = own.count;
  const int dim = layout.dim(), width = sketch_width(layout.block_len), channels = sketch_channels(dim);
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp, tiles = c.work.plans[b].tiles;
  const int bytes = sketch_bytes(dim, width), tiles_per_block = layout.tiles();
  const int first_tile = blockIdx.x * kScanWarps + warp, stride = scan_parts(layout) * kScanWarps;
  const uint8_t* sketch = c.step.slots[b].sketch + kv_head * bytes;
  const Scratch scratch = *c.step.scratch;
  const auto ask_for = [&](int t) {
    if (t < tiles) prefetch_together(sketch + int64_t{t} * layout.kv_heads * bytes, bytes, lane, kWarp);
  };
  ask_for(first_tile);
  for (int i = threadIdx.x; i < kMeanRounds * kWarp * kHeadTile; i += blockDim.x) {
    const int channel = i / kHeadTile, g = i % kHeadTile;
    reinterpret_cast<float*>(columns)[i] =
        channel < dim && g < heads ? c.work.queries[(first_head + g) * dim + channel] * kLog2e : 0;
  }
  __syncthreads();

  float2 mass{kNoPeak, 0};  // of head lane / 8
  for (int t = first_tile; t < tiles; t += stride) {
    const uint8_t* tile = sketch + int64_t{t} * layout.kv_heads * bytes;
    ask_for(t + stride);
    uint4 codes[kQuads][kStretches];
#pragma unroll
    for (int i = 0; i < kQuads * kStretches; ++i) {
      const int word = i / kStretches * 4 + lane % 4, token = i % kStretches * kWarp + lane / 4 * 4;
      const bool held = word * kSlotsPerWord < channels && token < width;
      codes[i / kStretches][i % kStretches] =
          held ? __ldcs(reinterpret_cast<const uint4*>(tile + 4 * (word * width + token))) : uint4{};
    }
    float products[kSlotRounds][kHeadTile], base[kHeadTile] = {}, unit[kHeadTile];
#pragma unroll
    for (int round = 0; round < kSlotRounds; ++round) {
      const int slot = min(round * kWarp + lane, channels - 1);
      const float4 q = columns[(Words > 8 ? span_begin(slot) : 0) + tile[sketch_channel_offset(dim, width) + slot]];
      const float step =
          slot < round * kWarp + lane ? 0 : load_value(tile + sketch_step_offset(dim, width), Format::BF16, slot);
      products[round][0] = q.x * step, products[round][1] = q.y * step;
      products[round][2] = q.z * step, products[round][3] = q.w * step;
    }
#pragma unroll
    for (int round = 0; round < kMeanRounds; ++round) {
      const float4 q = columns[round * kWarp + lane];  // zero past `dim`
      const float mean =
          load_value(tile + sketch_mean_offset(dim, width), Format::FP16, min(round * kWarp + lane, dim - 1));
      base[0] += q.x * mean, base[1] += q.y * mean, base[2] += q.z * mean, base[3] += q.w * mean;
    }
    __syncwarp();
#pragma unroll
    for (int g = 0; g < kHeadTile; ++g) {
      float top = 1e-30f;
#pragma unroll
      for (int round = 0; round < kSlotRounds; ++round) top = fmaxf(top, fabsf(products[round][g]));
      top = warp_max_magnitude(top);
      unit[g] = top * (1.f / 127 / kDotScale);
      const float inverse = 127 * reciprocal(top);
#pragma unroll
      for (int round = 0; round < kSlotRounds; ++round) {
        base[g] -= kCodeCentre * products[round][g];
        // Adding 1.5 * 2^23 leaves the rounded value in the low byte.
        reinterpret_cast<uint8_t*>(&weights[warp][2 * round + lane / 16][g])[lane % 4 * 4 + lane % 16 / 4] =
            static_cast<uint8_t>(__float_as_uint(fmaf(products[round][g], inverse, 0x1.8p23f)));
      }
    }
    __syncwarp();

    int dots[kStretches][4] = {};  // entry 2 * i + j is for this lane's token i and head j
    int4 fours[kQuads];
#pragma unroll
    for (int quad = 0; quad < kQuads; ++quad) {
      fours[quad] = weights[warp][min(4 * quad + lane % 4, Words - 1)][lane / 4 % kHeadTile];
    }
#pragma unroll
    for (int i = 0; i < 4 * kStretches; ++i) {
      const int j = i / kStretches;
      int (&sums)[4] = dots[i % kStretches];
#pragma unroll
      for (int& sum : sums) sum *= 4;
#pragma unroll
      for (int quad = 0; quad < kQuads; ++quad) {
        const int w[4] = {fours[quad].x, fours[quad].y, fours[quad].z, fours[quad].w};
        add_products(sums, codes[quad][i % kStretches], 0x03030303u << 2 * j, w[j]);
      }
    }

    const int count =
        tiles_per_block == 1 ? layout.block_len : min(kTile, layout.block_len - t % tiles_per_block * kTile);
    if (count < kTile) {
#pragma unroll
      for (int i = 0; i < 4 * kStretches; ++i) {
        if (i / 4 * kWarp + lane / 2 * 2 + i % 4 / 2 >= count) dots[i / 4][i % 4] = kNoToken;
      }
    }
    const bool odd = lane % 2;
    float totals[kHeadTile], above_base = 0;
    uint32_t levels[kStretches][4];
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      int top = kNoToken;
#pragma unroll
      for (int i = 0; i < kStretches; ++i) top = max(top, max(dots[i][j], dots[i][2 + j]));
      const int best[2] = {__reduce_max_sync(kAllLanes, odd ? kNoToken : top),
                           __reduce_max_sync(kAllLanes, odd ? top : kNoToken)};
      const float per_dot = (odd ? unit[2 + j] : unit[j]) * kLevelsPerOctave;
      float total = 0;
#pragma unroll
      for (int i = 0; i < 2 * kStretches; ++i) {
        const int below = dots[i / 2][i % 2 * 2 + j] - (odd ? best[1] : best[0]);
        const uint32_t level = __float_as_uint(fmaxf(fmaf(below, per_dot, kLevelTop), kLevelFloor));
        total += __uint_as_float(level << kLevelShift);
        levels[i / 2][i % 2 * 2 + j] = level;
      }
      totals[j] = odd ? 0 : total, totals[2 + j] = odd ? total : 0;
      const float heights[2] = {unit[j] * best[0], unit[2 + j] * best[1]};
      above_base = lane / 8 == j ? heights[0] : lane / 8 == 2 + j ? heights[1] : above_base;
    }
    const float peak = warp_sum_each(base) + above_base;
    add_mass(mass, peak, warp_sum_each(totals));
    const int64_t at = own.index * scratch.tiles + t;
#pragma unroll
    for (int i = 0; i < kStretches; ++i) {
      const uint32_t* own_levels = levels[i];
      scratch.levels[at * kTile + i * kWarp + lane] = __byte_perm(
          __byte_perm(own_levels[0], own_levels[1], 0x40), __byte_perm(own_levels[2], own_levels[3], 0x40), 0x5410);
    }
    if (lane % 8 == 0) scratch.peaks[at * kHeadTile + lane / 8] = peak;
  }
  store_masses(c, own, mass);
}

}  // namespace

void scan(cudaStream_t stream, const StepContext& c, bool rings) {
  const int words = sketch_channels(c.config.layout.dim()) / kSlotsPerWord;
  const auto kernel = words <= 2   ? scan_kernel<2>
                      : words <= 4 ? scan_kernel<4>
                      : words <= 8 ? scan_kernel<8>
                                   : scan_kernel<16>;
  launch(kernel, head_tile_grid(c.config, scan_parts(c.config.layout) + rings), kScanWarps * kWarp, 0, stream, c);
}

}  // namespace skv::cuda
