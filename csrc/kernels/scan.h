// Estimating every token's score from the sketch (base/sketch_layout.h), with byte dot products.
#pragma once

#include "base/sketch_layout.h"
#include "kernels/chunk.h"

namespace skv::SKV_ISA {

constexpr int kMaxChannels = sketch_channels(kMaxDim);
constexpr int kSlotsPerVec = kLanes / kHeadTile;

// Prefetches the scan's next tiles side by side, in step with the arithmetic. Memory delivers more to several streams
// than to one, so a scan takes a tile in turn from each quarter of its list.
class TilePrefetcher {
 public:
  static constexpr int kCount = 4;

  explicit TilePrefetcher(const SketchTiles& list)
      : turns(static_cast<int>(ceil_div(list.count, kCount))), list_(list), end_(sketch_bytes(list.dim, list.width)) {
    if (turns > 0) aim(0);
  }

  void start_turn(int turn) {
    while (at_ < end_) step();
    if (turn + 1 < turns) aim(turn + 1);
  }

  __attribute__((always_inline)) void step() {
    if (at_ >= end_) return;
    SKV_UNROLL for (const uint8_t* tile : next_) prefetch<Level::kFirst>(tile + at_);
    at_ += kLine;
  }

  const int turns;

 private:
  void aim(int turn) {
    SKV_UNROLL for (int i = 0; i < kCount; ++i) next_[i] = list_.tiles[lesser(i * turns + turn, list_.count - 1)];
    at_ = 0;
  }

  const SketchTiles& list_;
  const uint8_t* next_[kCount] = {};
  int64_t end_, at_ = end_;
};

// A tile's channels and steps applied to four query heads: the estimate is base + unit * (weights . codes).
struct TileQuery {
  int32_t weights[kMaxChannels / 4][kHeadTile];  // byte b of entry 4 * word + j is for slot 16 * word + 4 * b + j
  float unit[kHeadTile], base[kHeadTile];
};

// `columns` is the queries as [dim][4], so that one load fetches a channel for all four heads.
template <int Heads>
SKV_INLINE void fit_query(const uint8_t* tile, int dim, int width, const float* q, const float* columns,
                          TileQuery& out) {
  const int channels = sketch_channels(dim);
  const uint8_t *steps = tile + sketch_step_offset(dim, width), *chosen = tile + sketch_channel_offset(dim, width);
  Vec products[kMaxChannels / kSlotsPerVec], top{}, sum{};
  for (int64_t slot = 0; slot < channels; slot += kLanes) {
    const Vec step = load_bf16(steps + 2 * slot);
    const float* span = columns + span_begin(slot) * kHeadTile;
    SKV_UNROLL for (int part = 0; part < kHeadTile; ++part) {
      Vec spread{};
      SKV_UNROLL for (int i = 0; i < kLanes; ++i) spread[i] = step[part * kSlotsPerVec + i / kHeadTile];
      const Vec product = spread * load_quads(span, chosen + slot + part * kSlotsPerVec);
      products[slot / kSlotsPerVec + part] = product;
      top = max(top, abs(product));
      sum += product;
    }
  }
  SKV_UNROLL for (int step = kHeadTile; step < kLanes; step *= 2) {
    top = max(top, swap_lanes(top, step));
    sum += swap_lanes(sum, step);
  }
  const Vec unit = max(top, splat(1e-30f)) / 127.f, inverse = 1.f / unit;
  for (int word = 0; word < channels / kSlotsPerWord; ++word) {
    const Vec* some = products + word * (kSlotsPerWord / kSlotsPerVec);
    SKV_UNROLL for (int j = 0; j < 4; j += kSlotsPerVec) {
      Words packed{};
      SKV_UNROLL for (int b = 0; b < 4; ++b) {  // adding 1.5 * 2^23 leaves the rounded value in the low byte
        const Vec rounded = fma(some[(4 * b + j) / kSlotsPerVec], inverse, splat(0x1.8p23f));
        packed |= ((Words)rounded & 0xffu) << 8 * b;
      }
      store(out.weights[4 * word + j], packed);
    }
  }
  Vec dots[kLanes];
  clear(dots);
#pragma GCC unroll 4
  for (int c = 0; c < dim; c += kLanes) {
    const Vec mean = load_f16(tile + sketch_mean_offset(dim, width) + 2 * c);
    SKV_UNROLL for (int g = 0; g < Heads; ++g) dots[g] = fma(load(q + g * dim + c), mean, dots[g]);
  }
  const Vec base = sum_each(dots) - kCodeCentre * sum;
  __builtin_memcpy(out.unit, &unit, sizeof out.unit);
  __builtin_memcpy(out.base, &base, sizeof out.base);
}

// dots[g][token] = weights . codes, over the words [first, end) of one span: more could overflow the 16-bit sums.
// A later span adds to them.
template <int Heads>
SKV_INLINE void dot_codes(const uint8_t* tile, int first, int end, int width, const TileQuery& query,
                          int32_t (*dots)[kTile], TilePrefetcher& ahead) {
  for (int token = 0; token < width; token += 2 * kLanes) {
    if (token % 32 == 0) ahead.step();
    Ints sums[2 * Heads];
    clear(sums);
    for (int word = first; word < end; ++word) {
      if (word == (first + end) / 2 && token % 64 == 0) ahead.step();
      const int offset = 4 * (word * width + token);
      const Words packed[2] = {load<Words>(tile + offset), load<Words>(tile + offset + 4 * kLanes)};
      SKV_UNROLL for (int j = 0; j < 4; ++j) {
        const Words codes[2] = {packed[0] >> 2 * j & 0x03030303u, packed[1] >> 2 * j & 0x03030303u};
        SKV_UNROLL for (int g = 0; g < Heads; ++g) {
          SKV_UNROLL for (int v = 0; v < 2; ++v) {
            sums[2 * g + v] = pinned(dot_add(sums[2 * g + v], codes[v], query.weights[4 * word + j][g]));
          }
        }
      }
    }
    SKV_UNROLL for (int g = 0; g < Heads; ++g) {
      SKV_UNROLL for (int v = 0; v < 2; ++v) {
        int32_t* to = dots[g] + token + v * kLanes;
        store(to, dot_total(sums[2 * g + v]) + (first > 0 ? load<Ints>(to) : Ints{}));
      }
    }
  }
}

// Writes the tokens' levels, and adds up the weights that they stand for.
template <int Heads>
SKV_INLINE void write_levels(const int32_t (*dots)[kTile], int width, const Vec& best, const float* unit,
                             uint32_t* levels, Vec* totals, TilePrefetcher& ahead) {
  Ints top[Heads];
  Vec per_dot[Heads];
  SKV_UNROLL for (int g = 0; g < Heads; ++g) {
    top[g] = truncate(splat(best[g]));
    per_dot[g] = splat(unit[g] * (kLog2e * kLevelsPerOctave));
  }
  for (int i = 0; i < width; i += kLanes) {
    if (i % 64 == 0) ahead.step();
    Words word{};
    SKV_UNROLL for (int g = 0; g < Heads; ++g) {
      const Vec below = to_float(load<Ints>(dots[g] + i) - top[g]);
      const Words level = (Words)max(fma(below, per_dot[g], splat(kLevelTop)), splat(kLevelFloor));
      totals[g] += (Vec)(level << kLevelShift);
      word = (word & ~(0xffffffffu << 8 * g)) | level << 8 * g;
    }
    store(levels + i, word);
  }
}

// A `Dim` other than 0 is full tiles of that many channels, whose loops unroll. Arguments are copies, which no store
// can alias.
template <int Heads, int Dim>
__attribute__((noinline)) static void scan_heads(SketchTiles list, Queries queries, int head, Estimates out) {
  const int dim = Dim ? Dim : list.dim, width = Dim ? kTile : list.width;
  const float* q = queries.q + head * dim;
  alignas(64) float columns[kMaxDim * kHeadTile];
  alignas(64) int32_t dots[Heads][kTile];
  TilePrefetcher ahead(list);
  for (int i = 0; i < dim * kHeadTile; ++i) {
    columns[i] = i % kHeadTile < Heads ? q[i % kHeadTile * dim + i / kHeadTile] : 0;
  }
  for (int taken = 0; taken < ahead.turns * TilePrefetcher::kCount; ++taken) {
    const int turn = taken / TilePrefetcher::kCount, t = taken % TilePrefetcher::kCount * ahead.turns + turn;
    if (t == turn) ahead.start_turn(turn);
    if (t >= list.count) continue;
    uint32_t* levels = out.levels + (int64_t{t} * head_tiles(queries.heads) + head / kHeadTile) * width;
    prefetch_to_write(levels, width * sizeof *levels);
    TileQuery query;
    ahead.step();
    fit_query<Heads>(list.tiles[t], dim, width, q, columns, query);
    ahead.step();
    constexpr int kSpanWords = kSpanSlots / kSlotsPerWord;
    const int words = sketch_channels(dim) / kSlotsPerWord;
    dot_codes<Heads>(list.tiles[t], 0, lesser(words, kSpanWords), width, query, dots, ahead);
    if (words > kSpanWords) dot_codes<Heads>(list.tiles[t], kSpanWords, words, width, query, dots, ahead);
    for (int i = list.tokens[t]; i < width; ++i) {
      for (int g = 0; g < Heads; ++g) dots[g][i] = -(1 << 30);
    }
    Vec best{};
    SKV_UNROLL for (int g = 0; g < Heads; ++g) {
      Ints top = load<Ints>(dots[g]);
      SKV_UNROLL for (int i = kLanes; i < width; i += kLanes) {
        const Ints next = load<Ints>(dots[g] + i);
        top = next > top ? next : top;
      }
      best[g] = max_lane(to_float(top));
    }
    Vec totals[kLanes];
    clear(totals);
    write_levels<Heads>(dots, width, best, query.unit, levels, totals, ahead);
    const Vec total = sum_each(totals);
    SKV_UNROLL for (int g = 0; g < Heads; ++g) {
      out.peaks[(head + g) * out.stride + t] = query.base[g] + query.unit[g] * best[g];
      out.totals[(head + g) * out.stride + t] = total[g];
    }
  }
}

static void scan(const SketchTiles& list, const Queries& queries, const Estimates& out) {
  for_head_tiles(queries.heads, [&](int head, auto heads) {
    const int dim = list.width == kTile ? list.dim : 0;
    (dim == 128  ? scan_heads<heads.value, 128>
     : dim == 64 ? scan_heads<heads.value, 64>
                 : scan_heads<heads.value, 0>)(list, queries, head, out);
  });
}

template <int Heads>
__attribute__((noinline)) static void weigh_heads(Estimates estimates, int tiles, int heads, int head, int width,
                                                  const float* lse, bool add, float* out) {
  for (int t = 0; t < tiles; ++t, out += width) {
    Vec gaps{};
    SKV_UNROLL for (int g = 0; g < Heads; ++g) gaps[g] =
        estimates.peaks[(head + g) * estimates.stride + t] - lse[head + g];
    // The floor keeps every product a normal number, since subnormal ones are slow.
    const Vec factors = exp(min(max(gaps, splat(-40)), Vec{}));
    const uint32_t* levels = estimates.levels + (int64_t{t} * head_tiles(heads) + head / kHeadTile) * width;
    for (int i = 0; i < width; i += kLanes) {
      const Words word = load<Words>(levels + i);
      Vec sum = add ? load(out + i) : Vec{};
      SKV_UNROLL for (int g = 0; g < Heads; ++g) {
        const Words moved = 8 * g < kLevelShift ? word << (kLevelShift - 8 * g) : word >> (8 * g - kLevelShift);
        sum = fma((Vec)((moved & 0xffu << kLevelShift) | kLevelBase), splat(factors[g]), sum);
      }
      store(out + i, sum);
    }
  }
}

static void weigh(const Estimates& estimates, int tiles, int heads, int width, const float* lse, bool add, float* out) {
  for_head_tiles(heads, [&](int head, auto count) {
    weigh_heads<count.value>(estimates, tiles, heads, head, width, lse, add || head > 0, out);
  });
}

}  // namespace skv::SKV_ISA
