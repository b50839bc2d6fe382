// The k largest of many weights, by threshold instead of by sorting. Exact; ties go to the earlier entry.
#pragma once

#include <array>
#include <span>
#include <vector>

#include "runtime/team.h"

namespace skv {

// One list in a contest. Weights lie between 0 and about the number of query heads.
struct Entrant {
  static constexpr int kBins = 1024;

  std::span<const float> weights;
  std::vector<int32_t> winners;  // the result: ascending indices

  std::array<int32_t, kBins> histogram;
  std::vector<uint32_t> borderline;
  int64_t ties;
};

// Finds the k largest over all the lists together, working on the lists in parallel.
void top_k(Team& team, std::span<Entrant> entrants, int64_t k);

// The same for one long list, of which a small share wins. Negative weights never do.
void top_k_of_many(std::span<const float> weights, int64_t k, std::vector<int32_t>& winners);

}  // namespace skv
