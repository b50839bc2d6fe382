// What one KV head of one sequence attends at a decode step. Every selector produces this.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

namespace skv {

// The consecutive positions [begin, end).
struct Run {
  int32_t begin, end;
};

// Ascending positions, and their indices in a selector's scores.
struct Scored {
  std::span<const int32_t> tokens, indices;
};

// The positions that one KV head attends: runs, single tokens, and a weighted sample.
struct Selection {
  std::vector<Run> runs;  // ascending and disjoint
  Scored picked;          // single tokens, outside `runs`; the sequence owns their positions

  // A selector that has scored its tokens exactly hands the scores on, so that their keys are read once.
  // Query head g's score for a token is scores[g * score_stride + its index].
  const float* scores = nullptr;
  int64_t score_stride = 0;

  // The two halves of a sample (base/remainder.h), without the `repeats` that are among `picked`.
  Scored sample[2];
  float sample_weight = 1;
  int repeats = 0;

  void clear() {
    runs.clear();
    picked = sample[0] = sample[1] = {};
    repeats = 0;
    scores = nullptr;
  }

  void add(int32_t begin, int32_t end) {
    if (begin >= end) return;
    if (!runs.empty() && runs.back().end == begin) {
      runs.back().end = end;
    } else {
      runs.push_back({begin, end});
    }
  }

  // Drops the runs' positions outside [begin, end).
  void clip_runs(int32_t begin, int32_t end) {
    for (Run& run : runs) run = {std::max(run.begin, begin), std::min(run.end, end)};
    std::erase_if(runs, [](const Run& run) { return run.begin >= run.end; });
  }

  int64_t run_tokens() const {
    int64_t count = 0;
    for (const Run& run : runs) count += run.end - run.begin;
    return count;
  }

  int64_t size() const {
    return run_tokens() + std::ssize(picked.tokens) + std::ssize(sample[0].tokens) + std::ssize(sample[1].tokens);
  }
};

}  // namespace skv
