// Scanning the sketch, and choosing candidates by threshold. It follows kernels/scan.h.
//
//   scan    each token's estimated score per query head, as a 16-bit drop below its tile's best
//   weigh   its estimated softmax weight over the heads, as a 16-bit key, and a histogram of the keys' top 11 bits
//   refine  the bin where the wanted count is reached, and each part's histogram of the last 5 bits in that bin
//   emit    the positions above the threshold, and the earliest at it, in order
//
// Counts are integers and every sum has a fixed order, so the result is the same on every run.
#include "cuda/step.cuh"

namespace skv::cuda {
namespace {

constexpr int kScanWarps = 8, kSelectWarps = 16;
constexpr int kSelectThreads = kSelectWarps * kWarp;
constexpr int kHeadTile = 4;
constexpr int kPerLane = kTile / kWarp;  // a warp takes a tile, and a lane four tokens
constexpr float kLog2e = 1.44269504f, kDropsPerOctave = 1024;

// Views of the scan memory.
struct Scratch {
  __device__ explicit Scratch(const Context& c) : tiles(c.step.scan->tiles) {
    const int64_t heads = c.plan.batch * c.plan.layout.q_heads;
    drops = reinterpret_cast<ushort4*>(c.step.scan->data);
    keys = drops + heads * tiles * kWarp;
    peaks = reinterpret_cast<float*>(keys + c.plan.batch * c.plan.rankings * tiles * kWarp);
  }

  int64_t tiles;
  ushort4* drops;  // [batch][q_heads][tiles][lanes]
  ushort4* keys;   // [batch][rankings][tiles][lanes]; 0 for a token that may not be chosen
  float* peaks;    // [batch][q_heads][tiles], in base 2
};

__device__ int2 share(int count, int part, int parts) {
  return {static_cast<int>(int64_t{count} * part / parts), static_cast<int>(int64_t{count} * (part + 1) / parts)};
}

__device__ int warp_prefix(int x) {  // inclusive
  for (int step = 1; step < kWarp; step *= 2) {
    const int below = __shfl_up_sync(kAllLanes, x, step);
    if (threadIdx.x % kWarp >= step) x += below;
  }
  return x;
}

// Sums four values over the warp in six shuffles. Lanes 8 * g to 8 * g + 7 get the sum of x[g].
__device__ float warp_sum_each(const float (&x)[kHeadTile]) {
  const bool upper = threadIdx.x & 16, odd = threadIdx.x & 8;
  const float a = (upper ? x[2] : x[0]) + __shfl_xor_sync(kAllLanes, upper ? x[0] : x[2], 16);
  const float b = (upper ? x[3] : x[1]) + __shfl_xor_sync(kAllLanes, upper ? x[1] : x[3], 16);
  float sum = (odd ? b : a) + __shfl_xor_sync(kAllLanes, odd ? a : b, 8);
  for (int step = 4; step > 0; step /= 2) sum += __shfl_xor_sync(kAllLanes, sum, step);
  return sum;
}

__device__ float undrop(uint32_t drop) { return __uint_as_float(0x3f800000u - (drop << 13)); }

// Adds a peak and a total, in base 2, to another.
__device__ void add_mass(float2& mass, float peak, float total) {
  const float top = fmaxf(mass.x, peak);
  mass = {top, mass.y * exp2f(mass.x - top) + total * exp2f(peak - top)};
}

constexpr float kNoPeak = -3e38f;  // finite, so that empty parts add without making NaN

// Grid: parts of the tiles, KV heads times tiles of four query heads, sequences. `Words` bounds the code words
// per token, which keeps a tile in registers.
template <int Words>
__global__ void __launch_bounds__(kScanWarps* kWarp) scan_kernel(const __grid_constant__ Context c) {
  constexpr int kSlotRounds = Words * kSlotsPerWord / kWarp, kMeanRounds = Words;
  __shared__ float4 columns[kMeanRounds * kWarp];         // the four heads' queries, per channel
  __shared__ int4 weights[kScanWarps][Words][kHeadTile];  // byte b of component j is for slot 4 * b + j
  __shared__ float2 masses[kScanWarps][kHeadTile];
  const Layout& layout = c.plan.layout;
  const int b = blockIdx.z, head_tiles = (layout.group() + kHeadTile - 1) / kHeadTile,
            kv_head = blockIdx.y / head_tiles;
  const int first_head = b * layout.q_heads + kv_head * layout.group() + blockIdx.y % head_tiles * kHeadTile;
  const int heads = min(kHeadTile, layout.group() - blockIdx.y % head_tiles * kHeadTile);
  const int dim = layout.dim(), width = sketch_width(layout.block_len), channels = sketch_channels(dim);
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp, tiles = c.work.frames[b].tiles;
  const int bytes = sketch_bytes(dim, width), tiles_per_block = layout.tiles();
  const uint8_t* sketch = c.step.slots[b].sketch;
  const Scratch scratch(c);
  for (int i = threadIdx.x; i < kMeanRounds * kWarp * kHeadTile; i += blockDim.x) {
    const int channel = i / kHeadTile, g = i % kHeadTile;
    reinterpret_cast<float*>(columns)[i] =
        channel < dim && g < heads ? c.work.queries[(first_head + g) * dim + channel] * kLog2e : 0;
  }
  __syncthreads();

  float2 mass{kNoPeak, 0};  // of head lane / 8
  for (int t = blockIdx.x * kScanWarps + warp; t < tiles; t += kScanParts * kScanWarps) {
    const uint8_t* tile = sketch + (int64_t{t} * layout.kv_heads + kv_head) * bytes;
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
#pragma unroll
    for (int g = 0; g < kHeadTile; ++g) {
      if (count < kTile) {
#pragma unroll
        for (int i = 0; i < kPerLane; ++i) dots[g][i] = lane * kPerLane + i < count ? dots[g][i] : -(1 << 30);
      }
      const int best = __reduce_max_sync(kAllLanes, max(max(dots[g][0], dots[g][1]), max(dots[g][2], dots[g][3])));
      uint32_t drops[kPerLane];
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) {
        drops[i] =
            __float_as_uint(fminf((best - dots[g][i]) * (unit[g] * kDropsPerOctave), 65535.f) + 0x1p23f) & 0xffffu;
      }
      totals[g] = undrop(drops[0]) + undrop(drops[1]) + undrop(drops[2]) + undrop(drops[3]);
      if (g < heads) {
        scratch.drops[((first_head + g) * scratch.tiles + t) * kWarp + lane] =
            make_ushort4(drops[0], drops[1], drops[2], drops[3]);
      }
      if (lane / 8 == g) above_base = unit[g] * best;
    }
    const float peak = warp_sum_each(base) + above_base;
    add_mass(mass, peak, warp_sum_each(totals));
    if (lane % 8 == 0 && lane / 8 < heads) scratch.peaks[(first_head + lane / 8) * scratch.tiles + t] = peak;
  }
  if (lane % 8 == 0) masses[warp][lane / 8] = mass;
  __syncthreads();
  if (threadIdx.x >= heads) return;
  mass = masses[0][threadIdx.x];
  for (int i = 1; i < kScanWarps; ++i) add_mass(mass, masses[i][threadIdx.x].x, masses[i][threadIdx.x].y);
  c.work.masses[(first_head + threadIdx.x) * kScanParts + blockIdx.x] = mass;
}

// Five bits of exponent and eleven of mantissa, for weights from 2^-27 to 2^5. Smaller ones tie at 1.
__device__ uint32_t key_of(float weight) {
  return min(max(static_cast<int>(__float_as_uint(weight) >> 12) - ((127 - 27) << 11), 1), 65535);
}

// This kernel and the next two have the grid: parts, rankings, sequences.
__global__ void __launch_bounds__(kSelectThreads) weigh_kernel(const __grid_constant__ Context c) {
  extern __shared__ float lse[];  // per query head of the ranking
  __shared__ int histogram[kCoarseBins];
  const Layout& layout = c.plan.layout;
  const int ranking = blockIdx.z * c.plan.rankings + blockIdx.y, heads = layout.q_heads / c.plan.rankings;
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  const Frame frame = c.work.frames[blockIdx.z];
  const Scratch scratch(c);
  for (int bin = threadIdx.x; bin < kCoarseBins; bin += kSelectThreads) histogram[bin] = 0;
  for (int g = warp; g < heads; g += kSelectWarps) {
    float2 mass{kNoPeak, 0};
    for (int part = lane; part < kScanParts; part += kWarp) {
      const float2 other = c.work.masses[(ranking * heads + g) * kScanParts + part];
      add_mass(mass, other.x, other.y);
    }
    const float peak = warp_max(mass.x), total = warp_sum(mass.y * exp2f(mass.x - peak));
    if (lane == 0) lse[g] = peak + log2f(total);
  }
  __syncthreads();
  const int2 mine = share(frame.tiles, blockIdx.x, kParts);
  for (int t = mine.x + warp; t < mine.y; t += kSelectWarps) {
    float sums[kPerLane] = {};
#pragma unroll 4
    for (int g = 0; g < heads; ++g) {
      const int64_t at = (ranking * heads + g) * scratch.tiles + t;
      const ushort4 drops = __ldcs(scratch.drops + at * kWarp + lane);
      const float factor = exp2f(scratch.peaks[at] - lse[g]);
      sums[0] += factor * undrop(drops.x), sums[1] += factor * undrop(drops.y);
      sums[2] += factor * undrop(drops.z), sums[3] += factor * undrop(drops.w);
    }
    const int begin = layout.tile_position(t), end = min(frame.high, layout.tile_end(begin));
    uint32_t keys[kPerLane];
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      const int position = begin + lane * kPerLane + i;
      keys[i] = position >= frame.low && position < end ? key_of(sums[i]) : 0;
      if (keys[i] > 0) atomicAdd(&histogram[keys[i] / kFineBins], 1);
    }
    scratch.keys[(ranking * scratch.tiles + t) * kWarp + lane] = make_ushort4(keys[0], keys[1], keys[2], keys[3]);
  }
  __syncthreads();
  for (int bin = threadIdx.x; bin < kCoarseBins; bin += kSelectThreads) {
    if (histogram[bin] > 0) atomicAdd(&c.work.coarse[ranking * kCoarseBins + bin], histogram[bin]);
  }
}

// Gives each warp's exclusive prefix of `count`, which is the same in all its lanes, over the thread block.
__device__ int warps_before(int count, int (&counts)[kSelectWarps]) {
  if (threadIdx.x % kWarp == 0) counts[threadIdx.x / kWarp] = count;
  __syncthreads();
  return __reduce_add_sync(kAllLanes, threadIdx.x % kWarp < threadIdx.x / kWarp ? counts[threadIdx.x % kWarp] : 0);
}

__global__ void __launch_bounds__(kSelectThreads) refine_kernel(const __grid_constant__ Context c) {
  constexpr int kBinsPerThread = kCoarseBins / kSelectThreads;
  __shared__ int counts[kSelectWarps], fine[kFineBins + 1];
  __shared__ int2 cut;
  const int ranking = blockIdx.z * c.plan.rankings + blockIdx.y;
  const Frame frame = c.work.frames[blockIdx.z];
  if (frame.tiles == 0) return;
  const Scratch scratch(c);
  const int top_bin = kCoarseBins - 1 - threadIdx.x * kBinsPerThread, wanted = frame.note.candidates;
  int bins[kBinsPerThread], sum = 0;
#pragma unroll
  for (int i = 0; i < kBinsPerThread; ++i) sum += bins[i] = c.work.coarse[ranking * kCoarseBins + top_bin - i];
  if (threadIdx.x <= kFineBins) fine[threadIdx.x] = 0;
  const int prefix = warp_prefix(sum);
  int above = warps_before(__shfl_sync(kAllLanes, prefix, kWarp - 1), counts) + prefix - sum;
#pragma unroll
  for (int i = 0; i < kBinsPerThread; above += bins[i++]) {
    if (above < wanted && above + bins[i] >= wanted) cut = {top_bin - i, wanted - above};
  }
  __syncthreads();
  const int2 mine = share(frame.tiles, blockIdx.x, kParts);
  const ushort4* keys = scratch.keys + ranking * scratch.tiles * kWarp;
  const int cut_bin = cut.x;
  int higher = 0;
#pragma unroll 4
  for (int i = mine.x * kWarp + threadIdx.x; i < mine.y * kWarp; i += kSelectThreads) {
    const ushort4 four = keys[i];
    for (const int key : {four.x, four.y, four.z, four.w}) {
      higher += key / kFineBins > cut_bin;
      if (key / kFineBins == cut_bin && key > 0) atomicAdd(&fine[key % kFineBins], 1);
    }
  }
  higher = __reduce_add_sync(kAllLanes, higher);
  if (threadIdx.x % kWarp == 0) atomicAdd(&fine[kFineBins], higher);
  __syncthreads();
  if (threadIdx.x <= kFineBins)
    c.work.fine[(ranking * kParts + blockIdx.x) * (kFineBins + 1) + threadIdx.x] = fine[threadIdx.x];
  if (threadIdx.x == 0 && blockIdx.x == 0) c.work.cuts[ranking] = cut;
}

struct Threshold {
  int key, ties;                  // keys above `key` win, and so do the first `ties` that equal it
  int above_before, tied_before;  // in earlier parts
  int above, tied;                // in this part
};

// One warp works it out, with a lane for each fine bin and then for each part.
__device__ Threshold find_threshold(const int* fine, int2 cut) {
  static_assert(kFineBins == kWarp && kParts == kWarp);
  const int lane = threadIdx.x, part = blockIdx.x;
  int count = 0;
  for (int i = 0; i < kParts; ++i) count += fine[i * (kFineBins + 1) + kFineBins - 1 - lane];
  const int prefix = warp_prefix(count), holder = __ffs(__ballot_sync(kAllLanes, prefix >= cut.y)) - 1;
  const int bin = kFineBins - 1 - holder, tied = fine[lane * (kFineBins + 1) + bin];
  int above = 0;
  for (int i = bin + 1; i <= kFineBins; ++i) above += fine[lane * (kFineBins + 1) + i];
  return {cut.x * kFineBins + bin,
          cut.y - __shfl_sync(kAllLanes, prefix - count, holder),
          __reduce_add_sync(kAllLanes, lane < part ? above : 0),
          __reduce_add_sync(kAllLanes, lane < part ? tied : 0),
          __shfl_sync(kAllLanes, above, part),
          __shfl_sync(kAllLanes, tied, part)};
}

__device__ void emit(const Context& c, const Frame& frame) {
  __shared__ int fine[kParts * (kFineBins + 1)], above_counts[kSelectWarps], tied_counts[kSelectWarps];
  __shared__ Threshold found;
  const int ranking = blockIdx.z * c.plan.rankings + blockIdx.y, warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  const Scratch scratch(c);
  const int2 cut = c.work.cuts[ranking];
  for (int i = threadIdx.x; i < kParts * (kFineBins + 1); i += kSelectThreads)
    fine[i] = c.work.fine[ranking * kParts * (kFineBins + 1) + i];
  if (threadIdx.x < kCoarseBins / kParts)
    c.work.coarse[ranking * kCoarseBins + blockIdx.x * (kCoarseBins / kParts) + threadIdx.x] = 0;
  __syncthreads();
  if (warp == 0) {
    const Threshold threshold = find_threshold(fine, cut);
    if (lane == 0) found = threshold;
  }
  __syncthreads();
  const Threshold threshold = found;
  const int2 part = share(frame.tiles, blockIdx.x, kParts), mine = share(part.y - part.x, warp, kSelectWarps);
  const ushort4* keys = scratch.keys + (ranking * scratch.tiles + part.x) * kWarp + lane;
  int above = 0, tied = 0;
#pragma unroll 4
  for (int t = mine.x; t < mine.y; ++t) {
    const ushort4 four = keys[t * kWarp];
    for (const int key : {four.x, four.y, four.z, four.w}) above += key > threshold.key, tied += key == threshold.key;
  }
  above = threshold.above_before + warps_before(__reduce_add_sync(kAllLanes, above), above_counts);
  tied = threshold.tied_before + warps_before(__reduce_add_sync(kAllLanes, tied), tied_counts);
  int32_t* nominated = c.work.nominated + int64_t{ranking} * c.plan.room;
  for (int t = mine.x; t < mine.y; ++t) {
    const ushort4 four = keys[t * kWarp];
    int own = 0;  // both counts in one word
    for (const int key : {four.x, four.y, four.z, four.w})
      own += (key > threshold.key) + ((key == threshold.key) << 16);
    const int prefix = warp_prefix(own), all = __shfl_sync(kAllLanes, prefix, kWarp - 1);
    int my_above = above + ((prefix - own) & 0xffff), my_tied = tied + ((prefix - own) >> 16);
    int position = c.plan.layout.tile_position(part.x + t) + lane * kPerLane;
    for (const int key : {four.x, four.y, four.z, four.w}) {
      if (key > threshold.key || (key == threshold.key && my_tied < threshold.ties)) {
        nominated[my_above + min(my_tied, threshold.ties)] = position;
      }
      my_above += key > threshold.key, my_tied += key == threshold.key, ++position;
    }
    above += all & 0xffff, tied += all >> 16;
  }
  __syncthreads();
  // Scattered words would each cross the bus alone.
  const int end =
      threshold.above_before + threshold.above + min(threshold.tied_before + threshold.tied, threshold.ties);
  for (int i = threshold.above_before + min(threshold.tied_before, threshold.ties) + threadIdx.x; i < end;
       i += kSelectThreads) {
    c.plan.mailbox.candidates[int64_t{ranking} * c.plan.room + i] = nominated[i];
  }
}

__global__ void __launch_bounds__(kSelectThreads) emit_kernel(const __grid_constant__ Context c) {
  if (const Frame frame = c.work.frames[blockIdx.z]; frame.tiles > 0) emit(c, frame);
  ring_when_all_arrive(c);
}

}  // namespace

int64_t scan_bytes(const Plan& plan, int64_t tiles) {
  return plan.batch * tiles * ((plan.layout.q_heads + plan.rankings) * kTile * 2 + plan.layout.q_heads * 4);
}

void nominate(cudaStream_t stream, const Context& c) {
  const Layout& layout = c.plan.layout;
  const int words = sketch_channels(layout.dim()) / kSlotsPerWord;
  const dim3 scan_grid(kScanParts, layout.kv_heads * ceil_div(layout.group(), kHeadTile), c.plan.batch);
  (words <= 2   ? scan_kernel<2>
   : words <= 4 ? scan_kernel<4>
                : scan_kernel<8>)<<<scan_grid, kScanWarps * kWarp, 0, stream>>>(c);
  const dim3 grid(kParts, c.plan.rankings, c.plan.batch);
  // The compiler reads the lse four at a time.
  weigh_kernel<<<grid, kSelectThreads, round_up(layout.q_heads / c.plan.rankings, 4) * sizeof(float), stream>>>(c);
  refine_kernel<<<grid, kSelectThreads, 0, stream>>>(c);
  emit_kernel<<<grid, kSelectThreads, 0, stream>>>(c);
}

}  // namespace skv::cuda
