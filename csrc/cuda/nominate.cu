// From the scan's estimates to each ranking's candidates (cuda/threshold.cuh), and where their rows lie.
#include "cuda/hot.cuh"
#include "cuda/mass.cuh"
#include "cuda/threshold.cuh"

namespace skv::cuda {
namespace {

constexpr int kTilesAtOnce = 2;
constexpr int kPerLane = kTile / kWarp;  // tokens, where a warp takes a tile
// kLevelBase goes into the factors. That changes only the lowest octave of levels, which is below every key.
constexpr float kBaseScale = 0x1p96f;
static_assert(kLevelBase == 96u << 23);

// Gives each token a key from its estimated softmax weight, summed over the heads. The sample is always nominated.
__global__ void __launch_bounds__(kSelectThreads, 2) weigh_kernel(const __grid_constant__ StepContext c) {
  await_earlier_kernels();
  extern __shared__ float lse[];
  __shared__ int bins[kCoarseBins];
  const Layout& layout = c.config.layout;
  const int ranking = own_ranking(), members = layout.kv_heads / c.config.rankings, lane = threadIdx.x % kWarp;
  const int group = layout.group(), passes = head_tiles(group);
  const StepPlan plan = c.work.plans[blockIdx.z];
  const Scratch scratch = *c.step.scratch;
  const Histogram histogram(bins);
  const int2 mine = share(plan.tiles, blockIdx.x, kParts);
  find_lse(c, ranking, false, lse);
  __syncthreads();
  for (int first = mine.x + threadIdx.x / kWarp * kTilesAtOnce; first < mine.y; first += kSelectWarps * kTilesAtOnce) {
    float sums[kTilesAtOnce][kPerLane] = {};
#pragma unroll 1
    for (int pass = 0, member = 0, skipped = 0; member < members; ++pass) {
      const int64_t row = (ranking * members * passes + pass) * scratch.tiles;
      // Lane 4 * j + g works out the factor of tile j and head g.
      const int head = skipped + lane % kHeadTile, own = min(first + lane / kHeadTile, mine.y - 1);
      const float peak = scratch.peaks[(row + own) * kHeadTile + lane % kHeadTile];
      uint4 levels[kTilesAtOnce];
#pragma unroll
      for (int j = 0; j < kTilesAtOnce; ++j) {
        levels[j] =
            __ldcs(reinterpret_cast<const uint4*>(scratch.levels + (row + min(first + j, mine.y - 1)) * kTile) + lane);
      }
      const float factors = head < group ? exp2f(peak - lse[member * group + head]) * kBaseScale : 0;
      if ((skipped += kHeadTile) >= group) skipped = 0, ++member;
#pragma unroll
      for (int j = 0; j < kTilesAtOnce; ++j) {
        const uint32_t words[kPerLane] = {levels[j].x, levels[j].y, levels[j].z, levels[j].w};
#pragma unroll
        for (int g = 0; g < kHeadTile; ++g) {
          const float factor = __shfl_sync(kAllLanes, factors, kHeadTile * j + g);
#pragma unroll
          for (int i = 0; i < kPerLane; ++i) {
            const uint32_t word = words[i / 2 * 2 + g / 2];
            const uint32_t moved = __funnelshift_l(word, word, kLevelShift - 8 * (i % 2 * 2 + g % 2));
            sums[j][i] += factor * __uint_as_float(moved & 0xffu << kLevelShift);
          }
        }
      }
    }
#pragma unroll
    for (int j = 0; j < kTilesAtOnce; ++j) {
      if (first + j >= mine.y) break;
      const int begin = layout.tiles() == 1 ? (first + j) * layout.block_len : layout.tile_position(first + j);
      const int end = min(plan.high, layout.tiles() == 1 ? begin + layout.block_len : layout.tile_end(begin));
      uint32_t keys[kPerLane];
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) keys[i] = key_of(sums[j][i]);
      if (begin < plan.low || begin + kTile > end) {
#pragma unroll
        for (int i = 0, position = begin + lane * kPerLane; i < kPerLane; ++i, ++position) {
          if (position < plan.low || position >= end) keys[i] = 0;
        }
      }
      for (const uint32_t key : keys) histogram.add(key);
      reinterpret_cast<ushort4*>(scratch.keys + (ranking * scratch.tiles + first + j) * kTile)[lane] =
          make_ushort4(keys[0], keys[1], keys[2], keys[3]);
    }
  }
  __syncthreads();
  for (int i = threadIdx.x; i < plan.remainder.count; i += kSelectThreads) {
    const int token = plan.remainder.token(i);
    if (token < plan.low || token >= plan.high) continue;
    if (const int tile = layout.tile_index(token); tile >= mine.x && tile < mine.y) {
      histogram.raise(scratch.keys[(ranking * scratch.tiles + tile) * kTile + token - layout.tile_begin(token)]);
    }
  }
  histogram.add_to_global(c, ranking);
}

__global__ void __launch_bounds__(kSelectThreads) refine_kernel(const __grid_constant__ StepContext c) {
  await_earlier_kernels();
  const StepPlan plan = c.work.plans[blockIdx.z];
  const uint16_t* keys = c.step.scratch->keys + own_ranking() * c.step.scratch->tiles * kTile;
  const int2 mine = share(plan.tiles, blockIdx.x, kParts);
  if (plan.tiles > 0) refine(c, own_ranking(), plan.info.candidates, keys, {mine.x * kWarp, mine.y * kWarp});
}

// As many consecutive keys as a word has bits, for one thread. Past `end` they are zero, and so never win.
class KeyRun {
 public:
  static constexpr int kKeys = 32;

  __device__ KeyRun(const uint16_t* keys, int first, int end) {
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      vectors_[i] = first < end ? __ldg(reinterpret_cast<const uint4*>(keys + first) + i) : uint4{};
    }
  }

  // A bit for each key that reaches `key`.
  __device__ uint32_t reaching(uint32_t key) const {
    uint32_t bits = 0;
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) {
      const uint4& four = vectors_[i / 4];
      const uint32_t pair = i % 4 == 0 ? four.x : i % 4 == 1 ? four.y : i % 4 == 2 ? four.z : four.w;
      if (pair << 16 >= key << 16) bits |= 1u << 2 * i;
      if (pair >= key << 16) bits |= 2u << 2 * i;
    }
    return key > kTopKey ? 0 : bits;
  }

 private:
  static constexpr int kVectors = kKeys * sizeof(uint16_t) / sizeof(uint4);
  uint4 vectors_[kVectors];
};

// Writes this part's winners in order, and returns where they lie in `nominated`.
__device__ int2 list_winners(const StepContext& c, const StepPlan& plan, const Scratch& scratch, int32_t* nominated) {
  const Layout& layout = c.config.layout;
  const int2 part = share(plan.tiles, blockIdx.x, kParts);
  const uint16_t* keys = scratch.keys + (own_ranking() * scratch.tiles + part.x) * kTile;
  const int own_first = threadIdx.x * KeyRun::kKeys, end = (part.y - part.x) * kTile;
  KeyRun run(keys, own_first, end);  // these arrive while the threshold is found
  const Threshold threshold = find_threshold(c, own_ranking(), own_ranking(), blockIdx.x);
  int above = threshold.above_before, tied = threshold.tied_before;
  for (int done = 0; done < end; done += kSelectThreads * KeyRun::kKeys) {
    const int first = done + own_first, tile = part.x + first / kTile;
    if (done > 0) run = KeyRun(keys, first, end);
    const uint32_t reaching = run.reaching(threshold.key), ties = reaching & ~run.reaching(threshold.key + 1);
    const int own = __popc(reaching & ~ties) + (__popc(ties) << 16), prefix = warp_prefix(own);  // both counts in one
    const int2 warps = over_warps<kSelectWarps>(__shfl_sync(kAllLanes, prefix, kWarp - 1));
    const int before = warps.x + prefix - own;
    const int position = (layout.tiles() == 1 ? tile * layout.block_len : layout.tile_position(tile)) + first % kTile;
    int my_above = above + (before & 0xffff), my_tied = tied + (before >> 16);
    for (uint32_t left = reaching; left; left &= left - 1) {
      const int i = __ffs(left) - 1, tie = ties >> i & 1;
      if (!tie || my_tied < threshold.ties) nominated[my_above + min(my_tied, threshold.ties)] = position + i;
      my_above += !tie, my_tied += tie;
    }
    above += warps.y & 0xffff, tied += warps.y >> 16;
  }
  return {threshold.above_before + min(threshold.tied_before, threshold.ties), above + min(tied, threshold.ties)};
}

// Notes where a candidate's row comes from.
__device__ Source find_row(const StepContext& c, const StepPlan& plan, const Scratch& scratch, const HotRows& hot,
                           MissedRow row, int candidate) {
  const int head = row.head % c.config.layout.kv_heads;
  const int64_t index = row.head * scratch.capacity + candidate;
  const uint8_t* place = row.position < plan.hot_end ? hot.find(head, row.position, plan.now) : nullptr;
  Source source = place ? Source::kHot : Source::kFetched;
  if (int32_t* asker = !place && c.step.tokens > 1 ? scratch.asker(head, row.position) : nullptr) {
    if (const int earlier = atomicCAS(asker, 0, static_cast<int>(index) + 1)) {
      place = reinterpret_cast<const uint8_t*>(scratch.places + earlier - 1), source = Source::kShared;
    }
  }
  scratch.places[index] = place;
  return scratch.sources[index] = source;
}

// Finds the hot rows of some candidates, and lists the others as misses. Returns whether there were any.
__device__ bool look_up(const StepContext& c, const StepPlan& plan, const Scratch& scratch, const int32_t* nominated,
                        int2 range) {
  __shared__ MissedRow missed[kSelectThreads];  // scattered words would each cross the bus alone
  __shared__ int first_miss;
  const int members = c.config.layout.kv_heads / c.config.rankings, count = range.y - range.x;
  const HotRows hot(c, blockIdx.z);
  const int skipped_heads = blockIdx.z % c.step.tokens * c.config.layout.kv_heads;  // the CPU counts by sequence
  bool any = false;
  for (int done = 0; done < count * members; done += kSelectThreads) {
    const int item = done + threadIdx.x, candidate = range.x + item % count;
    MissedRow row{own_ranking() * members + item / count, -1};
    if (item < count * members) {
      row.position = nominated[candidate];
      if (find_row(c, plan, scratch, hot, row, candidate) != Source::kFetched) row.position = -1;
    }
    const uint32_t missing = __ballot_sync(kAllLanes, row.position >= 0);
    const int2 misses = over_warps<kSelectWarps>(__popc(missing));
    const int index = misses.x + __popc(missing & ((1u << threadIdx.x % kWarp) - 1));
    if (misses.y == 0) continue;
    any = true;
    if (threadIdx.x == 0) first_miss = atomicAdd(&c.work.counters->misses, misses.y);
    if (row.position >= 0) missed[index] = {row.head - skipped_heads, row.position};
    __syncthreads();
    if (row.position >= 0) scratch.misses[first_miss + index] = {row, candidate};
    if (threadIdx.x < misses.y) scratch.staging.missed[first_miss + threadIdx.x] = missed[threadIdx.x];
  }
  return any;
}

__global__ void __launch_bounds__(kSelectThreads, 2) emit_kernel(const __grid_constant__ StepContext c) {
  await_earlier_kernels();
  const StepPlan plan = c.work.plans[blockIdx.z];
  const Scratch scratch = *c.step.scratch;
  int32_t* nominated = scratch.nominated + own_ranking() * scratch.capacity;
  int2 range = plan.tiles > 0 ? list_winners(c, plan, scratch, nominated) : int2{0, 0};
  if (plan.info.chosen > 0 && blockIdx.x == kParts - 1) {
    for (int i = range.y + threadIdx.x; i < plan.info.rescored; i += kSelectThreads) {
      nominated[i] = max(plan.low, plan.high) + i - range.y;
    }
    range.y = plan.info.rescored;
  }
  __syncthreads();
  const bool missed = plan.info.chosen > 0 && look_up(c, plan, scratch, nominated, range);
  for (int i = range.x + threadIdx.x; !c.step.gpu_selects && i < range.y; i += kSelectThreads) {
    c.config.mailbox.candidates[int64_t{own_ranking()} * c.config.max_candidates + i] = nominated[i];
  }
  if (!last_to_arrive(c, missed || !c.step.gpu_selects)) return;
  if (!c.step.gpu_selects) return ring_doorbell(c);
  const volatile Counters& counters = *c.work.counters;
  if (counters.misses > 0) release_to_cpu();
  *static_cast<volatile uint64_t*>(&c.config.mailbox.doorbell->posted) =
      static_cast<uint64_t>(counters.misses) << 32 | counters.ticket;
}

}  // namespace

void nominate(cudaStream_t stream, const StepContext& c) {
  launch(weigh_kernel, ranking_grid(c.config), kSelectThreads, lse_bytes(c.config), stream, c);
  launch(refine_kernel, ranking_grid(c.config), kSelectThreads, 0, stream, c);
  launch(emit_kernel, ranking_grid(c.config), kSelectThreads, 0, stream, c);
}

}  // namespace skv::cuda
