// Each token's estimated score per query head, as a level below its tile's best. It follows kernels/scan.h.
#include "cuda/mass.cuh"

namespace skv::cuda {
namespace {

constexpr int kPerLane = kTile / kWarp;  // a warp takes a tile, and a lane four tokens

// `Words` bounds the code words per token, which keeps a tile in registers.
template <int Words>
__global__ void __launch_bounds__(kScanWarps* kWarp) scan_kernel(const __grid_constant__ Context c) {
  follow();
  constexpr int kSlotRounds = Words * kSlotsPerWord / kWarp, kMeanRounds = Words;
  __shared__ float4 columns[kMeanRounds * kWarp];         // the four heads' queries, per channel
  __shared__ int4 weights[kScanWarps][Words][kHeadTile];  // byte b of component j is for slot 4 * b + j
  const Layout& layout = c.plan.layout;
  const HeadTile own(c);
  const int b = blockIdx.z, kv_head = own.kv_head, first_head = own.first, heads = own.count;
  const int dim = layout.dim(), width = sketch_width(layout.block_len), channels = sketch_channels(dim);
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp, tiles = c.work.frames[b].tiles;
  const int bytes = sketch_bytes(dim, width), tiles_per_block = layout.tiles();
  const uint8_t* sketch = c.step.slots[b].sketch;
  const Scratch scratch = *c.step.scratch;
  for (int i = threadIdx.x; i < kMeanRounds * kWarp * kHeadTile; i += blockDim.x) {
    const int channel = i / kHeadTile, g = i % kHeadTile;
    reinterpret_cast<float*>(columns)[i] =
        channel < dim && g < heads ? c.work.queries[(first_head + g) * dim + channel] * kLog2e : 0;
  }
  __syncthreads();

  float2 mass{kNoPeak, 0};  // of head lane / 8
  for (int t = blockIdx.x * kScanWarps + warp; t < tiles; t += kScanParts * kScanWarps) {
    const uint8_t* tile = sketch + (int64_t{t} * layout.kv_heads + kv_head) * bytes;
    if (constexpr int kStride = kScanParts * kScanWarps; t + kStride < tiles) {  // this warp's next
      for (int at = 128 * lane; at < bytes + 127; at += 128 * kWarp)
        prefetch(tile + int64_t{kStride} * layout.kv_heads * bytes + min(at, bytes - 1));
    }
    uint4 codes[Words];
#pragma unroll
    for (int word = 0; word < Words; ++word) {
      const bool held = word * kSlotsPerWord < channels && lane * kPerLane < width;
      codes[word] = held ? __ldcs(reinterpret_cast<const uint4*>(tile + 4 * word * width) + lane) : uint4{};
    }
    float products[kSlotRounds][kHeadTile], base[kHeadTile] = {}, unit[kHeadTile];
#pragma unroll
    for (int round = 0; round < kSlotRounds; ++round) {
      const int slot = min(round * kWarp + lane, channels - 1);
      const float4 q = columns[tile[sketch_channel_offset(dim, width) + slot]];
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
      unit[g] = warp_max_magnitude(top) * (1.f / 127);
      const float inverse = __fdividef(1.f, unit[g]);
#pragma unroll
      for (int round = 0; round < kSlotRounds; ++round) {
        base[g] -= kCodeCentre * products[round][g];
        // Adding 1.5 * 2^23 leaves the rounded value in the low byte.
        reinterpret_cast<uint8_t*>(&weights[warp][2 * round + lane / 16][g])[lane % 4 * 4 + lane % 16 / 4] =
            static_cast<uint8_t>(__float_as_uint(fmaf(products[round][g], inverse, 0x1.8p23f)));
      }
    }
    __syncwarp();

    int dots[kHeadTile][kPerLane] = {};
#pragma unroll
    for (int word = 0; word < Words; ++word) {
      const uint32_t packed[kPerLane] = {codes[word].x, codes[word].y, codes[word].z, codes[word].w};
#pragma unroll
      for (int g = 0; g < kHeadTile; ++g) {
        const int4 four = weights[warp][word][g];
        const int w[4] = {four.x, four.y, four.z, four.w};
#pragma unroll
        for (int i = 0; i < 4 * kPerLane; ++i) {
          dots[g][i / 4] = __dp4a(static_cast<int>(packed[i / 4] >> i % 4 * 2 & 0x03030303u), w[i % 4], dots[g][i / 4]);
        }
      }
    }

    const int count =
        tiles_per_block == 1 ? layout.block_len : min(kTile, layout.block_len - t % tiles_per_block * kTile);
    float totals[kHeadTile], above_base = 0;
    uint32_t levels[kPerLane] = {};
#pragma unroll
    for (int g = 0; g < kHeadTile; ++g) {
      if (count < kTile) {
#pragma unroll
        for (int i = 0; i < kPerLane; ++i) dots[g][i] = lane * kPerLane + i < count ? dots[g][i] : -(1 << 30);
      }
      const int best = __reduce_max_sync(kAllLanes, max(max(dots[g][0], dots[g][1]), max(dots[g][2], dots[g][3])));
      totals[g] = 0;
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) {
        const uint32_t level =
            __float_as_uint(fmaxf(fmaf(dots[g][i] - best, unit[g] * kLevelsPerOctave, kLevelTop), kLevelFloor));
        totals[g] += __uint_as_float(level << kLevelShift);
        levels[i] = __byte_perm(levels[i], level, 0x4321);  // in at the top, so that head 0 ends lowest
      }
      if (lane / 8 == g) above_base = unit[g] * best;
    }
    const float peak = warp_sum_each(base) + above_base;
    add_mass(mass, peak, warp_sum_each(totals));
    const int64_t at = (b * gridDim.y + blockIdx.y) * scratch.tiles + t;
    reinterpret_cast<uint4*>(scratch.levels + at * kTile)[lane] = {levels[0], levels[1], levels[2], levels[3]};
    if (lane % 8 == 0) scratch.peaks[at * kHeadTile + lane / 8] = peak;
  }
  store_masses(c, own, mass);
}

}  // namespace

void scan(cudaStream_t stream, const Context& c) {
  const int words = sketch_channels(c.plan.layout.dim()) / kSlotsPerWord;
  const auto kernel = words <= 2 ? scan_kernel<2> : words <= 4 ? scan_kernel<4> : scan_kernel<8>;
  launch(kernel, head_tile_grid(c.plan, kScanParts), kScanWarps * kWarp, 0, stream, c);
}

}  // namespace skv::cuda
