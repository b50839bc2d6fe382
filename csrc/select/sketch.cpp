#include "select/sketch.h"

#include <algorithm>

#include "base/errors.h"
#include "select/sketch_tile.h"

namespace skv {
namespace {

constexpr int kTilesPerItem = SketchScan::kTilesPerItem;

}  // namespace

void SketchSelector::summarize_block(const Sequence& sequence, int layer, int head, int begin, int from, int to,
                                     uint8_t* summary) const {
  for (int token = from; token < to; token += kTile) {
    sketch_tile(sequence, layer, head, begin + token, summary + token / kTile * tile_bytes());
  }
}

// Writes the estimated weights of some tiles' tokens. Ineligible tokens get -1, and the sample outweighs all others.
void SketchSelector::weigh(int ranking, int first, int count, float* out) {
  const int width = this->width();
  scan_.weigh(ranking, first, count, out);
  scan_.mask(first, count, out);
  for (int t = 0; t < count; ++t) {
    const SketchScan::Tile& tile = scan_.tiles()[first + t];
    for (int s = remainder_.stratum(tile.position); s < remainder_.count; ++s) {
      const int token = remainder_.token(s) - tile.position;
      if (token >= tile.tokens) break;
      if (token >= 0) out[t * width + token] = 1e30f;
    }
  }
}

// A weight that somewhat more than `wanted` tokens reach, going by a sample of the tiles.
float SketchSelector::guess_floor(int ranking, int64_t wanted) {
  constexpr int kSampleTiles = 32;
  const int tiles = static_cast<int>(scan_.tiles().size()), taken = std::min(tiles, kSampleTiles);
  float sample[kSampleTiles * kTile];
  for (int i = 0; i < taken; ++i) weigh(ranking, (2 * i + 1) * tiles / (2 * taken), 1, sample + i * width());
  // Heavy tokens come in runs, and the margin covers a whole tile of them.
  return reached_by({sample, sample + taken * width()}, wanted * taken / tiles * 5 / 4 + kTile);
}

// Lists one work item's tokens whose weights reach `floor`. Weights are worked out a few tiles at a time, so that only
// those tokens leave the first-level cache.
void SketchSelector::shortlist(int ranking, int item, float floor) {
  constexpr int kAtOnce = 16;
  const int width = this->width(), end = std::min<int>((item + 1) * kTilesPerItem, scan_.tiles().size());
  Shortlist& list = rankings_[ranking].shortlists[item];
  list.clear();
  list.positions.reserve(kTilesPerItem * width), list.weights.reserve(kTilesPerItem * width);
  for (int first = item * kTilesPerItem; first < end; first += kAtOnce) {
    float weights[kAtOnce * kTile];
    int32_t indices[kAtOnce * kTile + kCollectPadding];
    const int count = std::min(kAtOnce, end - first);
    weigh(ranking, first, count, weights);
    const int64_t found = kernels().collect(weights, count * width, floor, indices);
    for (int64_t i = 0; i < found; ++i) {
      const int index = indices[i], tile = width == kTile ? index / kTile : index / width;
      weights[i] = weights[index];
      indices[i] = index + scan_.tiles()[first + tile].position - tile * width;
    }
    list.add(indices, weights, found);
  }
}

int64_t SketchSelector::Ranking::join() {
  all.clear();
  for (const Shortlist& list : shortlists) {
    all.add(list.positions.data(), list.weights.data(), std::ssize(list.weights));
  }
  return std::ssize(all.weights);
}

void SketchSelector::pick_heaviest(Team& team, int64_t wanted) {
  const int items = scan_.items();
  rankings_.resize(rankings());
  team.for_each(rankings(), [&](int ranking) {
    scan_.normalize(ranking);
    rankings_[ranking].floor = guess_floor(ranking, wanted);
    rankings_[ranking].shortlists.resize(items);
  });
  team.for_each(rankings() * items, [&](int i) { shortlist(i / items, i % items, rankings_[i / items].floor); });
  team.for_each(rankings(), [&](int ranking) {
    Ranking& own = rankings_[ranking];
    if (own.join() < wanted && own.floor > 0) {  // the sample misled
      for (int item = 0; item < items; ++item) shortlist(ranking, item, 0);
      own.join();
    }
    own.segment.load(own.all.weights, std::ssize(own.all.weights));
    SerialTeam serial;
    own.top_k.run(serial, {&own.segment, 1}, 1, wanted, [&](int) {
      const std::span<const int32_t> winners = own.segment.winners();
      candidates_[ranking].resize(winners.size());
      std::ranges::transform(winners, candidates_[ranking].begin(), [&](int i) { return own.all.positions[i]; });
    });
  });
}

void SketchSelector::take_gpu_candidates(int ranking, const GpuCandidates& given, int length) {
  const int32_t* first = given.positions + ranking * given.stride;
  candidates_[ranking].assign(first, first + given.count);
  int strays = 0;
  for (int32_t position : candidates_[ranking]) strays += position < 0 || position >= length;
  if (strays > 0) fail<RuntimeError>("the GPU nominated ", strays, " tokens that are not stored");
}

void SketchSelector::nominate(Team& team, const SelectorInput& input) {
  const GpuCandidates& given = input.gpu_candidates;
  // The tile that the newest token completes waits a step, as it must on the GPU.
  const int length = input.sequence.layers[input.layer].length;
  const int sketched = given.positions ? given.sketched : layout_.tile_begin(length - 1);
  if (given.positions) {
    team.for_each(rankings(), [&](int ranking) { take_gpu_candidates(ranking, given, length); });
  } else {
    summarize(team, input.sequence, input.layer, sketched);
    scan_.list_tiles(input.sequence, input.eligible, sketched);
    if (scan_.tiles().empty()) return TokenSelector::nominate(team, input);
    scan_.scan(team, input.sequence, input.layer, input.query);
    remainder_ = input.remainder;
    pick_heaviest(team, candidates_for(input.range));
  }
  for (std::vector<int32_t>& candidates : candidates_) {
    for (const Run& run : input.eligible) {
      for (int position = std::max(run.begin, sketched); position < run.end; ++position) {
        candidates.push_back(position);
      }
    }
  }
}

}  // namespace skv
