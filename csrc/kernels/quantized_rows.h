// The two products of attention over a chunk of Q8_0 or Q4_0 rows, in integers.
//
// Queries and weights are rounded to 16 bits, which adds about a hundredth of the error that Q8_0 has anyway.
// A lane sums a whole group before its scale applies: for keys each lane is a token, and for values a channel.
#pragma once

#include "kernels/chunk.h"

namespace skv::SKV_ISA {

constexpr float kShortMax = 32767;
constexpr int kMaxGroups = kMaxDim / kGroup;
constexpr int kChunkVecs = kChunk / kLanes;
template <Format F>
constexpr int kBits = value_bits(F);
template <Format F>
constexpr int kWords = kGroup * kBits<F> / 32;  // of a group's codes

// Rounds each of a * b to an integer in its lane's low half: adding 1.5 * 2^23 leaves it there.
SKV_INLINE Words round_product(Vec a, Vec b) { return (Words)fma(a, b, splat(0x1.8p23f)); }
SKV_INLINE Words join_halves(Words low, Words high) { return (low & 0xffffu) | high << 16; }
SKV_INLINE Shorts splat_pair(uint32_t pair) { return (Shorts)(pair + Words{}); }

// The signed code in bits [Low, Low + bits) of each 16. Q4_0's are stored with 8 added, which `flip` undoes.
template <Format F>
SKV_INLINE Shorts flip(Shorts x) {
  return F == Format::Q4_0 ? x ^ static_cast<int16_t>(0x8888) : x;
}

template <Format F>
SKV_INLINE Shorts code_at(Shorts flipped, int low) {
  if (F == Format::Q8_0 && low == 0) return low_bytes(flipped);
  typedef uint16_t Unsigned __attribute__((vector_size(sizeof(Shorts))));
  return (Shorts)((Unsigned)flipped << (16 - kBits<F> - low)) >> (16 - kBits<F>);
}

// Queries rounded to 16 bits: q[g][c] is unit[g] times the low half of pairs[g][c], whose high half is channel c + 2's.
struct ShortQueries {
  alignas(64) uint32_t pairs[kPassHeads][kMaxDim];
  float unit[kPassHeads];

  void load_from(const float* q, int heads, int dim) {
    for (int g = 0; g < heads; ++g, q += dim) {
      const float top = largest(q, dim);
      unit[g] = (top < 1e-30f ? 1e-30f : top) / kShortMax;
      uint32_t rounded[kMaxDim + kGroup];
      for (int c = 0; c < dim + kGroup; c += kLanes) {
        store(rounded + c, round_product(c < dim ? load(q + c) : Vec{}, splat(1 / unit[g])));
      }
      for (int c = 0; c < round_up(dim, kGroup); c += kLanes) {
        store(pairs[g] + c, join_halves(load<Words>(rounded + c), load<Words>(rounded + c + 2)));
      }
    }
  }
};

// The groups of a chunk's keys or values: their scales, and where their codes lie.
template <Format F>
class Groups {
 public:
  static constexpr int kBytes = row_bytes(F, kGroup);

  Groups(const uint8_t* const* rows, int offset, int dim)
      : count(static_cast<int>(ceil_div(dim, kGroup))), rows_(rows), offset_(offset), whole_(dim / kGroup) {
    int group = 0;
    for (; group + 4 <= count; group += 4) read_scales<4>(group);
    for (; group < count; ++group) read_scales<1>(group);
    if (whole_ < count) widen_last();
  }

  Vec scales(int group, int first) const { return load_f16(scales_[group] + first); }

  // A group's codes are at rows(group)[i] + codes(group).
  const uint8_t* const* rows(int group) const { return group < whole_ ? rows_ : last_rows_; }
  int64_t codes(int group) const { return group < whole_ ? offset_ + group * kBytes + 2 : 0; }

  const int count;

 private:
  template <int Count>
  __attribute__((always_inline)) void read_scales(int first) {
    const int64_t at = offset_ + first * kBytes;
    const uint8_t* const* rows = opaque(rows_);
    uint16_t* to = opaque(scales_[first]);
    SKV_UNROLL for (int i = 0; i < kChunk; i += 2) {
      const uint8_t *a = opaque(rows[i] + at), *b = opaque(rows[i + 1] + at);
      SKV_UNROLL for (int j = 0; j < Count; ++j) {
        to[j * kChunk + i] = opaque<uint32_t>(load<uint16_t>(a + j * kBytes));
        to[j * kChunk + i + 1] = opaque<uint32_t>(load<uint16_t>(b + j * kBytes));
      }
    }
  }

  // Copies a last group of 16 channels into the form of a whole one.
  __attribute__((noinline)) void widen_last() {
    constexpr int kHalf = (kBytes - 2) / 2;
    for (int i = 0; i < kChunk; ++i) {
      __builtin_memcpy(last_[i], rows_[i] + offset_ + whole_ * kBytes + 2, kHalf);
      for (int j = 0; j < kHalf; ++j) last_[i][kHalf + j] = last_[i][j] >> 4;
      last_rows_[i] = last_[i];
    }
  }

  const uint8_t* const* rows_;
  int offset_, whole_;
  alignas(64) uint16_t scales_[kMaxGroups][kChunk];
  const uint8_t* last_rows_[kChunk];
  uint8_t last_[kChunk][kBytes - 2];
};

// Adds one group's products for two vectors of tokens. A word's two halves hold channels c and c + 2, then those
// after them; Q4_0 has the channels 16 further on in between.
template <Format F, int Heads>
SKV_INLINE void dot_words(const Words* first, const Words* second, const uint32_t* pairs, const Vec* scales,
                          float* scores) {
  Ints sums[2 * Heads];
  clear(sums);
  SKV_UNROLL for (int word = 0; word < kWords<F>; ++word) {
    const Shorts words[2] = {flip<F>((Shorts)pinned((Ints)first[word])), flip<F>((Shorts)pinned((Ints)second[word]))};
    SKV_UNROLL for (int low = 0; low < 16; low += kBits<F>) {
      const Shorts codes[2] = {code_at<F>(words[0], low), code_at<F>(words[1], low)};
      SKV_UNROLL for (int g = 0; g < Heads; ++g) {
        const Shorts q = splat_pair(pairs[g * kMaxDim + 4 * word + low / 8 + low % 8 * 4]);
        SKV_UNROLL for (int v = 0; v < 2; ++v) sums[2 * g + v] = pinned(pair_dot(sums[2 * g + v], codes[v], q));
      }
    }
  }
  SKV_UNROLL for (int i = 0; i < 2 * Heads; ++i) {
    float* to = scores + i / 2 * kChunk + i % 2 * kLanes;
    store(to, fma(to_float(sums[i]), scales[i % 2], load(to)));
  }
}

// scores[g][i] = q[g] . rows[i], for the whole chunk.
template <Format F>
__attribute__((noinline)) static void dot_quantized(const uint8_t* const* rows, const ShortQueries& q, int heads,
                                                    int dim, ChunkScores scores, RowPrefetcher& ahead) {
  const Groups<F> groups(rows, 0, dim);
  for (int i = 0; i < heads * kChunk; i += kLanes) store(*scores + i, Vec{});
  ahead.start_phase(groups.count * kChunkVecs);
  for (int group = 0; group < groups.count; ++group) {
    for (int token = 0; token < kChunk; token += 2 * kLanes) {
      Words columns[2][kWords<F>];
      ahead.step();
      const uint8_t* const* some = opaque(groups.rows(group) + token);
      const int64_t codes = groups.codes(group);
      SKV_UNROLL for (int v = 0; v < 2; ++v) {
        SKV_UNROLL for (int word = 0; word < kWords<F>; word += 4) {
          load_columns(opaque(some + v * kLanes), opaque(codes + 4 * word), columns[v] + word);
        }
      }
      ahead.step();
      const Vec scales[2] = {groups.scales(group, token), groups.scales(group, token + kLanes)};
      for_head_tiles(heads, [&](int g, auto tile) __attribute__((always_inline)) {
        asm("" : "+m"(columns));  // keeps each tile from widening them all beforehand, into memory
        dot_words<F, tile.value>(columns[0], columns[1], opaque(q.pairs[g] + group * kGroup), scales,
                                 opaque(scores[g] + token));
      });
    }
  }
  for (int i = 0; i < heads * kChunk; i += kLanes) store(*scores + i, load(*scores + i) * q.unit[i / kChunk]);
}

// How far apart the two vectors of channels lie that come from the same bytes, or from adjacent ones.
template <Format F>
constexpr int kApart = F == Format::Q8_0 ? kLanes : kGroup / 2;

// Adds two vectors of channels, or one if only so many are `left`. Tokens i and i + 16 go together.
template <Format F, int Heads>
SKV_INLINE void add_pairs(const uint8_t* const* rows, int64_t offset, const uint32_t (*weights)[kChunk / 2],
                          const float* unit, int left, int64_t dim, float* out, RowPrefetcher& ahead) {
  Ints sums[2 * Heads];
  clear(sums);
  for (int64_t first = 0; first < kChunk / 2; first += 4) {
    ahead.step();
    const uint8_t* const* some = opaque(rows + first);
    const uint32_t* pairs = opaque(weights[0] + first);
    SKV_UNROLL for (int r = 0; r < 4; ++r) {
      const uint8_t *a = some[r] + offset, *b = some[r + kChunk / 2] + offset;
      Shorts codes[2];
      if constexpr (F == Format::Q8_0) {
        zip_bytes(a, b, codes);
      } else {
        const Shorts both = flip<F>(pair_bytes(a, b));
        codes[0] = code_at<F>(both, 8), codes[1] = code_at<F>(both, 12);
      }
      SKV_UNROLL for (int g = 0; g < Heads; ++g) {
        const Shorts weight = splat_pair(pairs[g * kChunk / 2 + r]);
        SKV_UNROLL for (int v = 0; v < 2; ++v) sums[2 * g + v] = pinned(pair_dot(sums[2 * g + v], codes[v], weight));
      }
    }
  }
  out = opaque(out), dim = opaque(dim);
  SKV_UNROLL for (int g = 0; g < Heads; ++g) {
    if constexpr (F == Format::Q8_0) unzip(sums + 2 * g);
    SKV_UNROLL for (int v = 0; v < 2; ++v) {
      float* to = out + g * dim + v * kApart<F>;
      if (v == 0 || left > kApart<F>) store(to, fma(to_float(sums[2 * g + v]), splat(unit[g]), load(to)));
    }
  }
}

// out[g] += sum over i of weights[g][i] * the values of rows[i], for the whole chunk. It overwrites the weights.
template <Format F>
__attribute__((noinline)) static void add_quantized(const uint8_t* const* rows, int offset, ChunkScores weights,
                                                    int heads, int dim, float* out, RowPrefetcher& ahead) {
  const Groups<F> groups(rows, offset, dim);
  Vec max_scale[kChunkVecs];  // each token's largest scale
  clear(max_scale);
  for (int group = 0; group < groups.count; ++group) {
    SKV_UNROLL for (int v = 0; v < kChunkVecs; ++v) max_scale[v] =
        max(max_scale[v], abs(groups.scales(group, v * kLanes)));
  }
  float unit[kPassHeads];
  for (int g = 0; g < heads; ++g) {
    Vec top = splat(1e-30f);
    SKV_UNROLL for (int v = 0; v < kChunkVecs; ++v) top = max(top, load(weights[g] + v * kLanes) * max_scale[v]);
    unit[g] = max_lane(top) * (1 / kShortMax);
    SKV_UNROLL for (int i = 0; i < kChunk; i += kLanes) store(weights[g] + i, load(weights[g] + i) * (1 / unit[g]));
  }
  alignas(64) uint32_t pairs[kMaxGroups][kPassHeads][kChunk / 2];
  for (int group = 0; group < groups.count; ++group) {
    SKV_UNROLL for (int i = 0; i < kChunk / 2; i += kLanes) {
      const Vec low = groups.scales(group, i), high = groups.scales(group, i + kChunk / 2);
      for (int g = 0; g < heads; ++g) {
        store(pairs[group][g] + i, join_halves(round_product(load(weights[g] + i), low),
                                               round_product(load(weights[g] + i + kChunk / 2), high)));
      }
    }
  }
  ahead.start_phase(head_tiles(heads) * groups.count * kHalfVecs * kChunk / 8);
  for_head_tiles(heads, [&](int g, auto tile) {
    for (int group = 0; group < groups.count; ++group) {
      const int left = dim - group * kGroup, end = F == Format::Q8_0 ? lesser(kGroup, left) : kGroup / 2;
      for (int c = 0; c < end; c += F == Format::Q8_0 ? 2 * kLanes : kLanes) {
        add_pairs<F, tile.value>(groups.rows(group), groups.codes(group) + c, pairs[group] + g, unit + g, left - c, dim,
                                 out + g * dim + group * kGroup + c, ahead);
      }
    }
  });
}

}  // namespace skv::SKV_ISA
