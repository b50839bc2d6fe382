// From a reach to each KV head's selection: the sink, the window, preselection, and fresh or reused picks.
#pragma once

#include "select/selector.h"

namespace skv {

class Planner {
 public:
  Planner(const Layout& layout, const SelectorOptions& options);

  Selector& selector() const { return *selector_; }

  // `step` counts generated tokens. The result is valid until the next call.
  std::vector<Selection>& select(Team& team, Sequence& sequence, int layer, const Query& query, const Reach& reach,
                                 int step, const Nominees& nominees);

  const std::vector<Selection>& selections() const { return selections_; }

 private:
  void fill_pool(const LayerState& state, Extent& extent);
  int leader_of(int layer) const;

  const Layout layout_;
  const SelectorOptions options_;
  std::unique_ptr<Selector> selector_;
  Selection pool_;
  std::vector<Selection> selections_;
};

}  // namespace skv
