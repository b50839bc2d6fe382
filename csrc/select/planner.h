// From SelectionParams to each KV head's selection.
#pragma once

#include "select/selector.h"

namespace skv {

// Builds each KV head's selection from the sink, the window, any preselection, and a selector's fresh or reused picks.
class Planner {
 public:
  Planner(const Layout& layout, const SelectorOptions& options);

  Selector& selector() const { return *selector_; }

  // Returns each KV head's selection, which is valid until the next call. `step` counts generated tokens.
  std::vector<Selection>& select(Team& team, Sequence& sequence, int layer, const Query& query,
                                 const SelectionParams& params, int step, const GpuCandidates& gpu_candidates);

  const std::vector<Selection>& selections() const { return selections_; }

 private:
  void find_eligible(const LayerState& state, AttendRange& range);
  int leader_of(int layer) const;

  const Layout layout_;
  const SelectorOptions options_;
  std::unique_ptr<Selector> selector_;
  Selection eligible_;
  std::vector<Selection> selections_;
};

}  // namespace skv
