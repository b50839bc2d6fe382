#include "model/estimate.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "kernels/kernels.h"
#include "model/aligned.h"

namespace skv {
namespace {

// Estimates one stretch of kMissKeys keys of one KV head, for all the tiles of its query heads.
void estimate_stretch(const EstimateArguments& args, int head, int stretch) {
  thread_local std::vector<float> memory;
  const int width = kernels().panel_width, tiles = args.heads / args.k.heads * args.tiles;
  const int64_t first_tile = int64_t{head} * tiles, first_term = first_tile * args.terms;
  const int floats = (args.dim + 3 * tiles) * width;
  float *panel = aligned_floats(memory, floats), *squares = panel + args.dim * width;
  float* misses = squares + 2 * tiles * width;
  std::fill_n(panel, floats, 0.f);
  const Terms terms{args.queries + first_term * args.dim, args.offsets + first_term, tiles * args.terms, args.dim,
                    args.terms / 2};
  const float heaviest = args.heaviest, certain = kCertain;
  const int end = std::min(args.k.tokens, (stretch + 1) * kMissKeys);
  for (int first = stretch * kMissKeys; first < end; first += width) {
    const int count = std::min(width, end - first);
    for (int i = 0; i < count; ++i) {
      const float* key = args.k.row(first + i, head);
      for (int c = 0; c < args.dim; ++c) panel[c * width + i] = key[c];
    }
    std::fill_n(squares, 2 * tiles * width, 0.f);
    kernels().add_squares(terms, panel, squares);
    for (int tile = 0; tile < tiles; ++tile) {
      const float *means = squares + 2 * tile * width, *outliers = means + width;
      int16_t* chances = args.chances + (first_tile + tile) * args.k.tokens + first;
      float* missed = misses + tile * width;
      for (int i = 0; i < count; ++i) {
        const float mean = means[i], outlier = outliers[i];
        chances[i] = static_cast<int16_t>(std::min(std::sqrt(mean + outlier), certain));
        missed[i] += std::min(outlier, heaviest) * std::max(1 - std::sqrt(mean) / certain, 0.f);
      }
    }
  }
  for (int tile = 0; tile < tiles; ++tile) {
    args.misses[(first_tile + tile) * ceil_div(args.k.tokens, kMissKeys) + stretch] =
        std::accumulate(misses + tile * width, misses + (tile + 1) * width, 0.f);
  }
}

}  // namespace

void estimate_chances(Team& team, const EstimateArguments& args) {
  const int stretches = ceil_div(args.k.tokens, kMissKeys);
  team.for_each(args.k.heads * stretches, [&](int i) { estimate_stretch(args, i / stretches, i % stretches); });
}

}  // namespace skv
