#include "store/snapshot.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/errors.h"

namespace skv {
namespace {

int stored_tokens(const Sequence& sequence, int layer) {
  const int64_t room = std::ssize(sequence.table()) * sequence.layout().block_len;
  return static_cast<int>(std::min<int64_t>(sequence.layers.at(layer).length, room));
}

// How many of the layer's first tokens have summaries, without a gap.
int summarized_tokens(const Sequence& sequence, int layer) {
  const int stored = stored_tokens(sequence, layer), block_len = sequence.layout().block_len;
  int tokens = 0;
  for (int more = block_len; more == block_len && tokens < stored; tokens += more) {
    more = sequence.store().summarized(layer, sequence.table()[tokens / block_len]);
  }
  return std::min(tokens, stored);
}

// The layout of the file's blocks. Throws ValueError if the part cannot be converted to it.
Layout file_layout(const Sequence& sequence, Part part, int block_len) {
  Layout layout = sequence.layout();
  const int own = std::exchange(layout.block_len, block_len);
  if (block_len == own) return layout;
  if (block_len < 1) fail<ValueError>("block_len is ", block_len, ", and needs to be at least 1");
  const auto refuse = [&](const auto&... reason) {
    fail<ValueError>("the file has blocks of ", block_len, " tokens and the cache of ", own, ", and ", reason...,
                     "; use block_size=", block_len);
  };
  if (part != Part::ROWS && !(part == Part::SUMMARIES && sequence.store().tiled_summaries)) {
    refuse("only rows and SKETCH summaries can change their block size");
  }
  if ((part == Part::SUMMARIES || layout.transform) && (block_len % kTile != 0 || own % kTile != 0)) {
    refuse(part == Part::ROWS ? "key_transform needs" : "sketches need", " both to be multiples of ", kTile);
  }
  return layout;
}

// The bytes of one tile's summary for one head, in a store with tiled summaries.
int64_t tile_summary_bytes(const BlockStore& store) { return store.summary_bytes / store.layout.tiles(); }

[[noreturn]] void fail_changed() { fail<RuntimeError>("the cache changed while it was being saved or loaded"); }

// The file's blocks that a buffer holds, and the stored tokens [begin, end) that they cover.
struct FileBlocks {
  FileBlocks(const Sequence& sequence, int layer, Part part, int first, int64_t bytes, int block_len)
      : layout(file_layout(sequence, part, block_len)), each(part_bytes(sequence, part, block_len)) {
    const int stored = stored_tokens(sequence, layer);
    if (each == 0 || bytes % each != 0 || first < 0 || first + bytes / each > ceil_div(stored, block_len)) {
      fail_changed();
    }
    count = static_cast<int>(bytes / each);
    begin = static_cast<int>(std::min<int64_t>(int64_t{first} * block_len, stored));
    end = static_cast<int>(std::min<int64_t>(int64_t{first + count} * block_len, stored));
  }

  Layout layout;
  int64_t each;  // bytes per block
  int count, begin, end;
};

// Consecutive tokens that lie in one block of the store and in one block of the file.
struct Overlap {
  int id, store_token;  // the store's block, and the first token's place in it
  int64_t file_offset;  // of the file's block in the buffer
  int file_token, tokens;
};

template <class Body>
void for_overlaps(const Sequence& sequence, const FileBlocks& file, Body body) {
  const int store_len = sequence.layout().block_len, file_len = file.layout.block_len;
  for (int position = file.begin, tokens; position < file.end; position += tokens) {
    const int store_token = position % store_len, file_token = position % file_len;
    tokens = std::min({store_len - store_token, file_len - file_token, file.end - position});
    body(Overlap{sequence.table()[position / store_len], store_token, (position - file.begin) / file_len * file.each,
                 file_token, tokens});
  }
}

// Calls copy(address in the store, offset in the buffer, bytes) for each contiguous piece of an overlap's rows or
// summaries. A tile that the layer's end cuts short has a mean, but no summary.
template <class Copy>
void for_pieces(const BlockStore& store, int layer, Part part, const Layout& file, const Overlap& at, Copy copy) {
  const Layout& own = store.layout;
  const int store_tile = at.store_token / kTile, file_tile = at.file_token / kTile;
  uint8_t* block = store.block(layer, at.id);
  for (int head = 0; head < own.kv_heads; ++head) {
    if (part == Part::SUMMARIES) {
      const int64_t tile_bytes = tile_summary_bytes(store);
      copy(store.summary(layer, at.id, head) + store_tile * tile_bytes,
           at.file_offset + (int64_t{head} * file.tiles() + file_tile) * tile_bytes, at.tokens / kTile * tile_bytes);
      continue;
    }
    copy(block + own.row_offset(head, at.store_token), at.file_offset + file.row_offset(head, at.file_token),
         int64_t{at.tokens} * own.pair_bytes());
    if (!own.transform) continue;
    copy(block + own.mean_offset(head, store_tile), at.file_offset + file.mean_offset(head, file_tile),
         ceil_div(at.tokens, kTile) * row_bytes(Format::FP16, own.dim()));
  }
}

void reblock_out(const Sequence& sequence, int layer, Part part, const FileBlocks& file, std::span<uint8_t> bytes) {
  const BlockStore& store = sequence.store();
  std::ranges::fill(bytes, 0);
  for_overlaps(sequence, file, [&](const Overlap& at) {
    if (part == Part::SUMMARIES && store.summarized(layer, at.id) < at.store_token + at.tokens) fail_changed();
    for_pieces(store, layer, part, file.layout, at, [&](const uint8_t* stored, int64_t offset, int64_t size) {
      std::memcpy(bytes.data() + offset, stored, size);
    });
  });
}

void reblock_in(Sequence& sequence, int layer, Part part, const FileBlocks& file, std::span<const uint8_t> bytes) {
  BlockStore& store = sequence.store();
  for_overlaps(sequence, file, [&](const Overlap& at) {
    for_pieces(store, layer, part, file.layout, at, [&](uint8_t* stored, int64_t offset, int64_t size) {
      std::memcpy(stored, bytes.data() + offset, size);
    });
    const int summarized = store.summarized(layer, at.id);
    if (part == Part::ROWS) {
      store.set_summarized(layer, at.id, std::min(summarized, at.store_token / kTile * kTile));
    } else if (summarized >= at.store_token) {
      store.set_summarized(layer, at.id, std::max(summarized, at.store_token + at.tokens / kTile * kTile));
    }
  });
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

int64_t part_bytes(const Sequence& sequence, Part part, int block_len) {
  const Layout layout = file_layout(sequence, part, block_len);
  const BlockStore& store = sequence.store();
  switch (part) {
    case Part::ROWS: return layout.block_bytes();
    case Part::SUMMARIES:
      return layout.kv_heads *
             (store.tiled_summaries ? layout.tiles() * tile_summary_bytes(store) : store.summary_bytes);
    case Part::IMPORTANCE: return int64_t{4} * layout.block_len * layout.q_heads;
    default: return int64_t{4} * layout.q_heads * sequence.importance().anchor_num();
  }
}

int blocks_with(const Sequence& sequence, int layer, Part part, int block_len) {
  const Layout file = file_layout(sequence, part, block_len);
  if (part == Part::SUMMARIES) return summarized_tokens(sequence, layer) / file.block_len;
  int blocks = static_cast<int>(ceil_div(stored_tokens(sequence, layer), file.block_len));
  if (part == Part::ROWS) return blocks;
  const Importance& importance = sequence.importance();
  for (; blocks > 0; --blocks) {
    const int key = sequence.importance_key(blocks - 1);
    if (part == Part::IMPORTANCE ? !!importance.totals(layer, key) : !!importance.anchors(layer, key)) break;
  }
  return blocks;
}

void copy_out(const Sequence& sequence, int layer, Part part, int first, std::span<uint8_t> bytes, int block_len) {
  const Layout& layout = sequence.layout();
  const BlockStore& store = sequence.store();
  const FileBlocks file(sequence, layer, part, first, std::ssize(bytes), block_len);
  if (block_len != layout.block_len) return reblock_out(sequence, layer, part, file, bytes);
  const int64_t each = file.each;
  for (int index = first; index < first + file.count; ++index) {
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

void copy_in(Sequence& sequence, int layer, Part part, int first, std::span<const uint8_t> bytes, int block_len) {
  const Layout& layout = sequence.layout();
  BlockStore& store = sequence.store();
  const FileBlocks file(sequence, layer, part, first, std::ssize(bytes), block_len);
  sequence.reserve(layer, file.begin, file.end);
  if (block_len != layout.block_len) return reblock_in(sequence, layer, part, file, bytes);
  const int64_t each = file.each;
  for (int index = first; index < first + file.count; ++index) {
    const uint8_t* in = bytes.data() + (index - first) * each;
    const int id = sequence.table()[index], key = sequence.importance_key(index);
    if (part == Part::ROWS) {
      std::memcpy(store.block(layer, id), in, each);
      store.set_summarized(layer, id, 0);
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
