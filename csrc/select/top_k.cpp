#include "select/top_k.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "kernels/kernels.h"

namespace skv {
namespace {

// Floats that are not negative order as their bits do.
uint32_t key_of(float weight) { return std::bit_cast<uint32_t>(weight); }

// Sixteen bins to a factor of two, from 2^-56 up.
int bin_of(float weight) {
  return std::clamp(static_cast<int>(key_of(weight) >> 19) - 16 * (127 - 56), 0, Entrant::kBins - 1);
}

// A threshold that somewhat more than k weights reach, judged from a sample.
float guess_threshold(std::span<const float> weights, int64_t k) {
  constexpr int kSampledWinners = 64;
  const int64_t stride = k / kSampledWinners | 1;  // odd, so that it does not keep step with tiles
  if (stride < 4 || 4 * k > std::ssize(weights)) return 0;
  std::array<int32_t, Entrant::kBins> histogram{};
  for (size_t i = stride / 2; i < weights.size(); i += stride) ++histogram[weights[i] > 0 ? bin_of(weights[i]) : 0];
  int bin = Entrant::kBins;
  for (int64_t wanted = k * 3 / 2 / stride; wanted > 0 && bin > 0;) wanted -= histogram[--bin];
  return bin == 0 ? 0 : std::bit_cast<float>((bin + 16 * (127 - 56)) << 19);
}

}  // namespace

void top_k(Team& team, std::span<Entrant> entrants, int64_t k) {
  const int count = static_cast<int>(entrants.size());
  team.for_each(count, [&](int i) {
    entrants[i].histogram.fill(0);
    for (float weight : entrants[i].weights) ++entrants[i].histogram[bin_of(weight)];
  });
  int bin = Entrant::kBins - 1;  // of the k-th largest
  for (int64_t in_bin; bin > 0; --bin, k -= in_bin) {
    in_bin = 0;
    for (const Entrant& entrant : entrants) in_bin += entrant.histogram[bin];
    if (in_bin >= k) break;
  }
  team.for_each(count, [&](int i) {
    entrants[i].borderline.clear();
    for (float weight : entrants[i].weights) {
      if (bin_of(weight) == bin) entrants[i].borderline.push_back(key_of(weight));
    }
  });
  thread_local std::vector<uint32_t> keys;
  keys.clear();
  for (const Entrant& entrant : entrants) keys.insert(keys.end(), entrant.borderline.begin(), entrant.borderline.end());
  k = std::min(k, std::ssize(keys));
  uint32_t cut = bin == 0 ? 0 : UINT32_MAX;  // with nothing in the bin: every weight wins, or k was 0
  if (k > 0) {
    std::nth_element(keys.begin(), keys.begin() + (k - 1), keys.end(), std::greater<>());
    cut = keys[k - 1];
  }
  int64_t ties = k - std::ranges::count_if(keys, [&](uint32_t key) { return key > cut; });
  for (Entrant& entrant : entrants) {
    entrant.ties = std::min<int64_t>(ties, std::ranges::count(entrant.borderline, cut));
    ties -= entrant.ties;
  }
  team.for_each(count, [&](int i) {
    Entrant& entrant = entrants[i];
    entrant.winners.resize(entrant.weights.size());
    int32_t* next = entrant.winners.data();
    int64_t left = entrant.ties;
    for (int32_t index = 0; index < std::ssize(entrant.weights); ++index) {
      const uint32_t key = key_of(entrant.weights[index]);
      *next = index;
      next += key > cut;
      if (key == cut && left-- > 0) ++next;
    }
    entrant.winners.resize(next - entrant.winners.data());
  });
}

void top_k_of_many(std::span<const float> weights, int64_t k, std::vector<int32_t>& winners) {
  thread_local std::vector<int32_t> indices;
  thread_local std::vector<float> survivors;
  thread_local Entrant entrant;
  indices.resize(std::max(indices.size(), weights.size()));
  const float guess = guess_threshold(weights, k);
  int64_t found = kernels().collect(weights.data(), std::ssize(weights), guess, indices.data());
  if (found < k && guess > 0) found = kernels().collect(weights.data(), std::ssize(weights), 0, indices.data());
  survivors.resize(found);
  for (int64_t i = 0; i < found; ++i) survivors[i] = weights[indices[i]];
  entrant.weights = survivors;
  SoloTeam solo;
  top_k(solo, {&entrant, 1}, k);
  winners.resize(entrant.winners.size());
  for (size_t i = 0; i < winners.size(); ++i) winners[i] = indices[entrant.winners[i]];
}

}  // namespace skv
