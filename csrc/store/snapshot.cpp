#include "store/snapshot.h"

#include <algorithm>
#include <cstring>

#include "base/errors.h"

namespace skv {
namespace {

int stored_blocks(const Sequence& sequence, int layer) {
  const int64_t blocks = ceil_div(sequence.layers.at(layer).length, sequence.layout().block_len);
  return static_cast<int>(std::min(blocks, std::ssize(sequence.table())));
}

int checked_count(const Sequence& sequence, int layer, Part part, int first, int64_t bytes) {
  const int64_t each = part_bytes(sequence, part);
  if (each == 0 || bytes % each != 0 || first < 0 || first + bytes / each > stored_blocks(sequence, layer)) {
    fail<RuntimeError>("the cache changed while it was being saved or loaded");
  }
  return static_cast<int>(bytes / each);
}

// Rows that a rewind has left behind must not leak into a file.
void erase_tail(const Layout& layout, int tokens, uint8_t* block) {
  for (int head = 0; head < layout.kv_heads; ++head) {
    std::fill(block + layout.row_offset(head, tokens), block + layout.row_offset(head + 1, 0), 0);
    if (!layout.transform) continue;
    const int tiles = static_cast<int>(ceil_div(tokens, kTile));
    std::fill(block + layout.mean_offset(head, tiles), block + layout.mean_offset(head + 1, 0), 0);
  }
}

int exact_pair_bytes(const Layout& layout) { return 2 * row_bytes(Format::FP16, layout.dim()); }

}  // namespace

int64_t part_bytes(const Sequence& sequence, Part part) {
  const Layout& layout = sequence.layout();
  switch (part) {
    case Part::ROWS: return layout.block_bytes();
    case Part::SUMMARIES: return layout.kv_heads * sequence.store().summary_bytes;
    case Part::IMPORTANCE: return int64_t{4} * layout.block_len * layout.q_heads;
    default: return int64_t{4} * layout.q_heads * sequence.importance().anchor_num();
  }
}

int blocks_with(const Sequence& sequence, int layer, Part part) {
  int blocks = stored_blocks(sequence, layer);
  if (part == Part::ROWS) return blocks;
  if (part == Part::SUMMARIES) {
    const int block_len = sequence.layout().block_len;
    const int full = std::min(blocks, sequence.layers[layer].length / block_len);
    for (blocks = 0; blocks < full && sequence.store().summarized(layer, sequence.table()[blocks]) == block_len;) {
      ++blocks;
    }
    return blocks;
  }
  const Importance& importance = sequence.importance();
  for (; blocks > 0; --blocks) {
    const int key = sequence.importance_key(blocks - 1);
    if (part == Part::IMPORTANCE ? !!importance.totals(layer, key) : !!importance.anchors(layer, key)) break;
  }
  return blocks;
}

void copy_out(const Sequence& sequence, int layer, Part part, int first, std::span<uint8_t> bytes) {
  const Layout& layout = sequence.layout();
  const BlockStore& store = sequence.store();
  const int count = checked_count(sequence, layer, part, first, std::ssize(bytes));
  const int64_t each = part_bytes(sequence, part);
  for (int index = first; index < first + count; ++index) {
    uint8_t* out = bytes.data() + (index - first) * each;
    const int key = sequence.importance_key(index);
    const int tokens = std::min(layout.block_len, sequence.layers[layer].length - index * layout.block_len);
    if (part == Part::ROWS) {
      std::memcpy(out, sequence.block(layer, index), each);
      erase_tail(layout, tokens, out);
    } else if (part == Part::SUMMARIES) {
      for (int head = 0; head < layout.kv_heads; ++head) {
        std::memcpy(out + head * store.summary_bytes, store.summary(layer, sequence.table()[index], head),
                    store.summary_bytes);
      }
    } else if (part == Part::IMPORTANCE) {
      std::memset(out, 0, each);
      const float* totals = sequence.importance().totals(layer, key);
      if (totals) std::memcpy(out, totals, sizeof(float) * tokens * layout.q_heads);
    } else {
      const uint16_t* anchors = sequence.importance().anchors(layer, key);
      for (int64_t i = 0; i < each / 4; ++i) {
        const int32_t offset = anchors ? anchors[i] : -1;
        std::memcpy(out + 4 * i, &offset, 4);
      }
    }
  }
}

void copy_in(Sequence& sequence, int layer, Part part, int first, std::span<const uint8_t> bytes) {
  const Layout& layout = sequence.layout();
  BlockStore& store = sequence.store();
  const int count = checked_count(sequence, layer, part, first, std::ssize(bytes));
  const int64_t each = part_bytes(sequence, part);
  sequence.reserve(layer, first * layout.block_len, (first + count) * layout.block_len);
  for (int index = first; index < first + count; ++index) {
    const uint8_t* in = bytes.data() + (index - first) * each;
    const int id = sequence.table()[index], key = sequence.importance_key(index);
    if (part == Part::ROWS) {
      std::memcpy(store.block(layer, id), in, each);
    } else if (part == Part::SUMMARIES) {
      for (int head = 0; head < layout.kv_heads; ++head) {
        std::memcpy(store.summary(layer, id, head), in + head * store.summary_bytes, store.summary_bytes);
      }
      store.set_summarized(layer, id, layout.block_len);
    } else if (part == Part::IMPORTANCE) {
      if (std::all_of(in, in + each, [](uint8_t byte) { return byte == 0; })) continue;
      std::vector<float> totals(each / 4);
      std::memcpy(totals.data(), in, each);
      sequence.importance().set_totals(layer, key, std::move(totals));
    } else {
      std::vector<int32_t> offsets(each / 4);
      std::memcpy(offsets.data(), in, each);
      if (std::ranges::min(offsets) < 0) continue;
      sequence.importance().set_anchors(layer, key, {offsets.begin(), offsets.end()});
    }
  }
}

ExactCopy exact_rows(const Sequence& sequence, int layer) {
  const LayerState& state = sequence.layers.at(layer);
  const auto gather = [&](int begin, int end) {
    std::string rows;
    for (int position = begin; position < end; ++position) {
      for (int head = 0; head < sequence.layout().kv_heads; ++head) {
        rows.append(reinterpret_cast<const char*>(state.exact.row(head, position)),
                    exact_pair_bytes(sequence.layout()));
      }
    }
    return rows;
  };
  const int begin = state.exact.recent_begin();
  return {gather(0, state.exact.sink_end()), state.exact.holds(begin, state.length) ? gather(begin, state.length) : ""};
}

void set_exact_rows(Sequence& sequence, int layer, const ExactCopy& copy) {
  const Layout& layout = sequence.layout();
  LayerState& state = sequence.layers.at(layer);
  const int64_t pair = exact_pair_bytes(layout);
  const int64_t sink = std::ssize(copy.sink) / pair / layout.kv_heads;
  const int64_t recent = std::ssize(copy.recent) / pair / layout.kv_heads;
  if (sink > std::min(kSinkTokens, state.length) || recent > std::min(kTile, state.length)) {
    fail<ValueError>("there are more exact rows than the layer can hold");
  }
  state.exact.hold(layout, static_cast<int>(sink), state.length - static_cast<int>(recent), state.length);
  const auto scatter = [&](const char* rows, int begin, int end) {
    for (int position = begin; position < end; ++position) {
      for (int head = 0; head < layout.kv_heads; ++head, rows += pair) {
        std::memcpy(state.exact.row(head, position), rows, pair);
      }
    }
  };
  scatter(copy.sink.data(), 0, state.exact.sink_end());
  scatter(copy.recent.data(), state.exact.recent_begin(), state.length);
}

}  // namespace skv
