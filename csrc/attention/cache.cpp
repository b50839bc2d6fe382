#include "attention/cache.h"

#include <algorithm>
#include <cmath>

#include "attention/gather_misses.h"
#include "base/errors.h"
#include "select/sketch_tile.h"
#include "store/rows.h"

namespace skv {
namespace {

void check_capacity(const char* name, int64_t rows, int64_t needed) {
  if (needed > rows) fail<ValueError>(name, " has room for ", rows, " tokens, and the lengths need ", needed);
}

}  // namespace

Cache::Cache(const Layout& layout, const SelectorOptions& options, int capacity)
    : planner_(layout, options),
      store_(std::make_shared<BlockStore>(layout, planner_.selector().summary_bytes(), options.anchor == Anchor::SKETCH,
                                          capacity)),
      anchor_num_(options.anchor_num),
      table_importance_(std::make_shared<Importance>(layout, anchor_num_)),
      attender_(layout),
      dense_(layout.kv_heads) {}

std::shared_ptr<Sequence> Cache::new_sequence(bool own_blocks) {
  return std::make_shared<Sequence>(
      store_, own_blocks ? std::make_shared<Importance>(layout(), anchor_num_) : table_importance_, own_blocks);
}

// Checks all the step's tokens and makes room for them, and only then stores each sequence's first.
void Cache::store_first_tokens(Team& team, const Batch& batch, const DecodeArguments& step) {
  const int tokens = step.tokens(batch);
  pasts_.resize(batch.size());
  for (int b = 0; b < batch.size(); ++b) {
    pasts_[b] = batch.locate(b, step.layer, tokens);
    check_rows(team, layout(), step.k.slice(b, b + tokens), step.v.slice(b, b + tokens));
    batch.sequences[b]->reserve(step.layer, pasts_[b], pasts_[b] + tokens);
  }
  for (int b = 0; b < batch.size(); ++b) {
    store_token(team, *batch.sequences[b], step, b, pasts_[b]);
    if (batch.lengths && batch.trusted) batch.lengths.at<int32_t>(b) = pasts_[b] + tokens;
  }
}

void Cache::store_token(Team& team, Sequence& sequence, const DecodeArguments& step, int b, int past) {
  write_rows(team, sequence, step.layer, past, step.k.slice(b, b + 1), step.v.slice(b, b + 1));
}

void Cache::attend(Team& team, Sequence& sequence, const DecodeArguments& step, int b) {
  LayerState& state = sequence.layers[step.layer];
  const StepInfo* info = step.infos ? step.infos + b : nullptr;
  GpuCandidates gpu_candidates;
  if (info && info->sketched >= 0) {
    gpu_candidates = {&step.candidates.at<int32_t>(b), step.candidates.shape[2], info->candidates, info->sketched};
  }
  gpu_candidates.attended = info && info->chosen > 0;
  if (step.index >= 0) state.steps = step.index;
  query_.load(layout(), step.q[b], step.scale, step.softcap);
  std::vector<Selection>& selections =
      planner_.select(team, sequence, step.layer, query_, step.params, state.steps, gpu_candidates);
  state.steps += static_cast<bool>(step.k);

  int64_t tokens = info ? int64_t{info->chosen} * layout().kv_heads : 0;
  for (const Selection& selection : selections) tokens += selection.size() + selection.repeats;
  sequence.usage.add(static_cast<double>(tokens) / layout().kv_heads, state.length);
  // The mass, and the factors of a sample, come from the whole selection, also where the GPU attends a part of it.
  const bool twice =
      info && (step.mass || (step.params.sampled && std::ranges::any_of(selections, &Selection::scores)));
  const auto pass = [&](const View& out, bool same_factors) {
    attender_.attend(team, sequence, step.layer, query_, selections, out, same_factors);
    for (int head = 0; step.mass && !same_factors && head < layout().q_heads; ++head) {
      step.mass.at<float>(b, head) = attender_.plain_lse()[head];
    }
  };
  if (twice) pass({}, false);
  if (info) {
    for (Selection& selection : selections) selection.clip_runs(info->sink_end, info->recent_begin);
  }
  pass(step.out ? step.out[b] : View{}, twice);
  for (int head = 0; step.lse && head < layout().q_heads; ++head) step.lse.at<float>(b, head) = attender_.lse()[head];
}

// Turns the selection's lse, which `attend` left in `step.mass`, into its share of dense attention.
void Cache::measure_mass(Team& team, const Sequence& dense, const DecodeArguments& step, int b) {
  const int length = dense.layers[step.layer].length;
  for (Selection& selection : dense_) {
    selection.clear();
    selection.add(step.params.sliding ? std::max(0, length - step.params.sliding) : 0, length);
  }
  attender_.attend(team, dense, step.layer, query_, dense_, {});
  for (int head = 0; head < layout().q_heads; ++head) {
    float& mass = step.mass.at<float>(b, head);
    mass = length == 0 ? 1 : std::min(std::exp(mass - attender_.lse()[head]), 1.f);
  }
}

// Sketches the tile that a layer's latest token has completed, if any, into bytes [kv_heads, tile].
void Cache::export_sketch(Team& team, const Sequence& sequence, int layer, const View& out) {
  const int length = sequence.layers[layer].length, begin = layout().tile_begin(length - 1);
  if (layout().tile_end(begin) != length) return;
  team.for_each(layout().kv_heads, [&](int head) { sketch_tile(sequence, layer, head, begin, out.address(head)); });
}

void Cache::decode(Team& team, const Batch& batch, const DecodeArguments& step, const Batch* origin) {
  const int tokens = step.tokens(batch), rows = tokens * batch.size();
  if (step.k) store_first_tokens(team, batch, step);
  for (int row = 0; row < rows; ++row) {
    const int b = row / tokens, token = row % tokens;
    Sequence& sequence = step.k ? *batch.sequences[b] : batch.seek(b, step.layer);
    if (step.k && token > 0) store_token(team, sequence, step, row, pasts_[b] + token);
    attend(team, sequence, step, row);
    if (step.mass) measure_mass(team, origin ? origin->seek(b, step.layer) : sequence, step, row);
    if (step.new_sketch) export_sketch(team, sequence, step.layer, step.new_sketch[row]);
  }
  if (!step.infos) return;
  if (spans_tiles(layout(), pasts_[0], tokens)) {
    std::atomic_ref(step.doorbell->sketched.ready).store(1, std::memory_order_release);
  }
  if (std::any_of(step.infos, step.infos + rows, [](const StepInfo& info) { return info.chosen; })) {
    gather_misses(team, batch, step.layer, *step.doorbell, step.timeout);
  }
}

void Cache::write(Team& team, const Batch& batch, int layer, const View& k, const View& v, int count, bool in_place) {
  pasts_.resize(batch.size());
  const auto fresh = [&](const View& rows, int b) {
    const int first = in_place ? pasts_[b] : 0;
    return rows[b].slice(first, first + count);
  };
  for (int b = 0; b < batch.size(); ++b) {
    pasts_[b] = batch.locate(b, layer, count);
    if (in_place) check_capacity("the key tensor", k.shape[1], pasts_[b] + count);
    check_rows(team, layout(), fresh(k, b), fresh(v, b));
    batch.sequences[b]->reserve(layer, pasts_[b], pasts_[b] + count);
  }
  for (int b = 0; b < batch.size(); ++b) {
    Sequence& sequence = *batch.sequences[b];
    if (in_place) read_rows(team, sequence, layer, 0, k[b].slice(0, pasts_[b]), v[b].slice(0, pasts_[b]));
    if (count == 0) continue;
    write_rows(team, sequence, layer, pasts_[b], fresh(k, b), fresh(v, b));
    sequence.start_prompt(layer);
  }
}

void Cache::claim(const Batch& batch, int layer, int count, bool written) {
  for (int b = 0; b < batch.size(); ++b) {
    const int past = batch.locate(b, layer, count);
    batch.sequences[b]->reserve(layer, past, past + count);
    if (!written) continue;
    batch.sequences[b]->advance(layer, past, past + count);
    batch.sequences[b]->start_prompt(layer);
  }
}

void Cache::read(Team& team, const Batch& batch, int layer, int begin, const View& k, const View& v) {
  for (int b = 0; b < batch.size(); ++b) {
    const int length = batch.locate(b, layer, 0);
    if (begin < 0 || begin > length) fail<ValueError>("cannot read from token ", begin, " of ", length);
    check_capacity("the key tensor", k.shape[1], length - begin);
    read_rows(team, *batch.sequences[b], layer, begin, k[b].slice(0, length - begin), v[b].slice(0, length - begin));
  }
}

void Cache::add_importance(Team& team, const Batch& batch, int layer, const View& scores, int width) {
  pasts_.resize(batch.size());
  for (int b = 0; b < batch.size(); ++b) {
    pasts_[b] = batch.locate(b, layer, width) + width;
    check_capacity("importance_cache", scores.shape[1], pasts_[b]);
  }
  for (int b = 0; b < batch.size(); ++b) {
    Sequence& sequence = *batch.sequences[b];
    std::vector<int32_t> keys(ceil_div(pasts_[b], layout().block_len));
    for (int i = 0; i < std::ssize(keys); ++i) keys[i] = sequence.importance_key(i);
    sequence.importance().add(team, layer, keys, scores[b].slice(0, pasts_[b]));
  }
}

template <class Body>
void Cache::for_blocks(const Batch& batch, Body body) {
  Batch lenient = batch;  // layers may differ in length, and these calls name one length for all
  lenient.trusted = true;
  pasts_.resize(batch.size());
  for (int b = 0; b < batch.size(); ++b) pasts_[b] = lenient.locate(b, 0, 0);
  for (int b = 0; b < batch.size(); ++b) {
    Sequence& sequence = *batch.sequences[b];
    body(sequence, static_cast<int>(std::min<int64_t>(pasts_[b], std::ssize(sequence.table()) * layout().block_len)));
  }
}

void Cache::summarize(Team& team, const Batch& batch) {
  for_blocks(batch, [&](Sequence& sequence, int length) {
    for (int layer = 0; layer < layout().layers; ++layer) {
      if (store_->has_rows(layer)) planner_.selector().summarize(team, sequence, layer, length);
    }
  });
}

void Cache::clear_importance(const Batch& batch) {
  for_blocks(batch, [&](Sequence& sequence, int length) {
    for (int layer = 0; layer < layout().layers; ++layer) {
      for (int i = 0; i < ceil_div(length, layout().block_len); ++i) {
        sequence.importance().clear(layer, sequence.importance_key(i));
      }
    }
  });
}

void Cache::clear_blocks(const Batch& batch) {
  for_blocks(batch, [&](Sequence& sequence, int length) {
    const int64_t blocks = ceil_div(length, layout().block_len);
    store_->erase(std::span(sequence.table()).first(blocks));
    for (int i = 0; i < blocks; ++i) {
      for (int layer = 0; layer < layout().layers; ++layer) {
        sequence.importance().forget(layer, sequence.importance_key(i), 0);
      }
    }
    if (length > 0) sequence.truncate(0);
  });
}

}  // namespace skv
