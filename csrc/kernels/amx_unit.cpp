// The products for kernels/attend.h on AMX, for BF16 rows, which its tiles take as they are.
//
// Queries and weights go in as two bfloat16 planes, a value and what it leaves, which keeps 16 bits. Eight heads
// fill a tile that way, and cost no more than one.
#include "kernels/attend.h"

namespace skv::amx {
namespace {

constexpr int kTileRows = 16, kTileChannels = 32;

// The contents of one AMX tile register, in memory.
struct alignas(64) AmxTile {
  Words rows[kTileRows];
};

// GCC's tile instructions do not tell it which memory they use.
SKV_INLINE void barrier(const void* memory) { asm volatile("" ::"r"(memory) : "memory"); }

SKV_INLINE void split(const float* x, Words& high, Words& low) {
  const Vec a = load(x), b = load(x + kLanes), a_high = (Vec)((Words)a & 0xffff0000u),
            b_high = (Vec)((Words)b & 0xffff0000u);
  high = (Words)_mm512_cvtne2ps_pbh(b_high, a_high);
  low = (Words)_mm512_cvtne2ps_pbh(b - b_high, a - a_high);
}

SKV_INLINE void transpose(const AmxTile& tile, AmxTile& out) {
  const uint8_t* rows[kTileRows];
  SKV_UNROLL for (int i = 0; i < kTileRows; ++i) rows[i] = reinterpret_cast<const uint8_t*>(tile.rows + i);
  SKV_UNROLL for (int word = 0; word < kLanes; word += 4) load_columns(rows, 4 * word, out.rows + word);
}

// Computes one pass's query-key and weight-value products with AMX tiles.
class AmxProducts {
 public:
  AmxProducts(const RowList& list, const float* q, int heads)
      : list_(list), heads_(heads), blocks_(list.dim / kTileChannels) {
    struct alignas(64) {  // the operand of ldtilecfg
      uint8_t palette = 1, reserved[15] = {};
      uint16_t bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
      uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
    } shapes;
    barrier(&shapes);
    _tile_loadconfig(&shapes);
    for (int block = 0; !list.scores && block < blocks_; ++block) {
      AmxTile planes{};
      for (int g = 0; g < heads; ++g) {
        split(q + g * list.dim + block * kTileChannels, planes.rows[g], planes.rows[kPassHeads + g]);
      }
      transpose(planes, queries_[block]);
    }
  }

  ~AmxProducts() { _tile_release(); }

  void dot(const uint8_t* const* rows, int, ChunkScores scores, RowPrefetcher& ahead) const {
    AmxTile keys[kMaxBlocks][2], sums[2];
    ahead.start_phase(kChunk / 2);
    for (int i = 0; i < kChunk; ++i) {
      if (i % 2 == 0) ahead.step();
      for (int block = 0; block < blocks_; ++block) {
        keys[block][i / kTileRows].rows[i % kTileRows] = load<Words>(rows[i] + 64 * block);
      }
    }
    barrier(keys);
    _tile_zero(0);
    _tile_zero(1);
    for (int block = 0; block < blocks_; ++block) {
      _tile_loadd(2, queries_ + block, 64);
      _tile_loadd(3, keys[block], 64);
      _tile_loadd(4, keys[block] + 1, 64);
      _tile_dpbf16ps(0, 3, 2);
      _tile_dpbf16ps(1, 4, 2);
    }
    _tile_stored(0, sums, 64);
    _tile_stored(1, sums + 1, 64);
    barrier(sums);
    for (int half = 0; half < 2; ++half) {
      AmxTile planes;
      transpose(sums[half], planes);
      SKV_UNROLL for (int g = 0; g < kPassHeads; ++g) {
        store(scores[g] + half * kLanes, (Vec)planes.rows[g] + (Vec)planes.rows[kPassHeads + g]);
      }
    }
  }

  // A tile takes tokens in pairs. Interleaving two rows sends alternate fours of channels to two tiles.
  void add(const uint8_t* const* rows, int, ChunkScores weights, float* out, RowPrefetcher& ahead) const {
    AmxTile planes, values[kMaxBlocks][2], sums[kMaxBlocks][2];
    SKV_UNROLL for (int g = 0; g < kPassHeads; ++g) split(weights[g], planes.rows[g], planes.rows[kPassHeads + g]);
    ahead.start_phase(kTileRows + 2 * blocks_);
    for (int i = 0; i < kTileRows; ++i) {
      ahead.step();
      for (int block = 0, at = list_.v_offset; block < blocks_; ++block, at += 64) {
        const __m512i a = load<__m512i>(rows[2 * i] + at), b = load<__m512i>(rows[2 * i + 1] + at);
        values[block][0].rows[i] = (Words)_mm512_unpacklo_epi16(a, b);
        values[block][1].rows[i] = (Words)_mm512_unpackhi_epi16(a, b);
      }
    }
    barrier(&planes), barrier(values);
    _tile_loadd(2, &planes, 64);
    for (int block = 0; block < blocks_; ++block) {
      _tile_zero(0);
      _tile_zero(1);
      _tile_loadd(3, values[block], 64);
      _tile_loadd(4, values[block] + 1, 64);
      _tile_dpbf16ps(0, 2, 3);
      _tile_dpbf16ps(1, 2, 4);
      ahead.step();
      _tile_stored(0, sums[block], 64);
      _tile_stored(1, sums[block] + 1, 64);
    }
    barrier(sums);
    for (int block = 0; block < blocks_; ++block) {
      ahead.step();
      for (int g = 0; g < heads_; ++g) {
        const auto total = [&](const AmxTile& tile) { return (Vec)tile.rows[g] + (Vec)tile.rows[kPassHeads + g]; };
        Ints both[2] = {(Ints)total(sums[block][0]), (Ints)total(sums[block][1])};
        unzip(both);
        float* to = out + g * list_.dim + block * kTileChannels;
        SKV_UNROLL for (int v = 0; v < 2; ++v) store(to + v * kLanes, load(to + v * kLanes) + (Vec)both[v]);
      }
    }
  }

 private:
  static constexpr int kMaxBlocks = kMaxDim / kTileChannels;

  const RowList& list_;
  int heads_, blocks_;
  AmxTile queries_[kMaxBlocks];
};

}  // namespace

// Both need whole tiles of channels.
void score_bf16(const RowList& list, const Queries& queries, float* out, int64_t stride) {
  score<AmxProducts>(list, queries, out, stride);
}

void attend_bf16(const RowList& list, const Queries& queries, const SoftmaxState& state) {
  attend<AmxProducts>(list, queries, state);
}

}  // namespace skv::amx
