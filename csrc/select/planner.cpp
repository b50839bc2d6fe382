#include "select/planner.h"

#include <algorithm>

#include "select/anchors.h"
#include "select/sketch.h"

namespace skv {
namespace {

std::unique_ptr<Selector> make_selector(const Layout& layout, const SelectorOptions& options) {
  switch (options.anchor) {
    case Anchor::SKETCH: return std::make_unique<SketchSelector>(layout, options);
    case Anchor::EXACT: return std::make_unique<TokenSelector>(layout, options);
    default: return std::make_unique<AnchorSelector>(layout, options);
  }
}

}  // namespace

Planner::Planner(const Layout& layout, const SelectorOptions& options)
    : layout_(layout), options_(options), selector_(make_selector(layout, options)), selections_(layout.kv_heads) {}

// Lists the positions that the selector may choose from. With a preselection, the blocks that came after it are all
// attended, unless a budget makes them compete.
void Planner::find_eligible(const LayerState& state, AttendRange& range) {
  eligible_.clear();
  const auto offer = [&](int begin, int end) {
    eligible_.add(std::max(begin, range.sink_end), std::min(end, range.window_begin));
  };
  if (!state.preselection) return offer(0, state.length);
  const int block_len = layout_.block_len, scored_end = state.preselection->end * block_len;
  if (!range.has_budget) range.window_begin = std::clamp(scored_end, range.sink_end, range.window_begin);
  for (int block : state.preselection->blocks) offer(block * block_len, (block + 1) * block_len);
  offer(scored_end, state.length);
}

// The layer whose picks this one uses. Layers before the first leader follow the last, from the step before.
int Planner::leader_of(int layer) const {
  if (options_.layer_offset >= layout_.layers) return 0;
  if (layer < options_.layer_offset) layer = layout_.layers - 1;
  return layer - (layer - options_.layer_offset) % options_.layer_step;
}

std::vector<Selection>& Planner::select(Team& team, Sequence& sequence, int layer, const Query& query,
                                        const SelectionParams& params, int step, const GpuCandidates& gpu_candidates) {
  const LayerState& state = sequence.layers[layer];
  const int unit = selector_->unit();
  AttendRange range = attend_range(params, layout_.block_len, unit, state.length);
  find_eligible(state, range);
  for (Selection& selection : selections_) {
    selection.clear();
    selection.add(0, range.sink_end);
  }
  if (eligible_.size() <= range.tokens) {
    for (Selection& selection : selections_) {
      for (const Run& run : eligible_.runs) selection.add(run.begin, run.end);
    }
  } else if (range.tokens > 0 && !gpu_candidates.attended) {
    const int leader = leader_of(layer);
    Picks& picks = sequence.layers[leader].picks;
    // When the leader is a dense layer, the first sparse layer after it stands in.
    const bool due = step % options_.token_step == 0 && (layer == leader || layer == picks.made_by);
    if (due || picks.made_by < 0 || picks.range.tokens > range.tokens ||
        picks.range.window_begin > range.window_begin || picks.range.sink_end != range.sink_end) {
      picks.made_by = -1;
      picks.per_head.resize(layout_.kv_heads);
      const Remainder remainder = state.preselection ? Remainder{} : remainder_of(params, range);
      selector_->choose(team, {sequence, layer, query, range, eligible_.runs, gpu_candidates, remainder}, picks,
                        selections_);
      picks.made_by = layer;
      picks.range = range;
    }
    for (int head = 0; head < layout_.kv_heads; ++head) {
      if (unit == 1) {
        selections_[head].picked.tokens = picks.per_head[head];
      } else {
        for (int begin : picks.per_head[head]) selections_[head].add(begin, begin + unit);
      }
    }
  }
  for (Selection& selection : selections_) selection.add(range.window_begin, state.length);
  return selections_;
}

}  // namespace skv
