#include "store/block_store.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/errors.h"
#include "runtime/machine.h"

namespace skv {
namespace {

// Asking the kernel for free memory takes too long to do for every block.
constexpr int64_t kCheckEvery = 32 << 20;
constexpr int64_t kMaxTokens = 1 << 30;

int machine_capacity(const Layout& layout) {
  // Four times what fits when all layers are written, since some may stay empty or the machine may swap.
  const int64_t blocks = 4 * physical_memory() / (layout.block_bytes() * layout.layers);
  return static_cast<int>(std::clamp<int64_t>(blocks, 1, kMaxTokens / layout.block_len));
}

// Calls body(first, end) for each stretch of consecutive ids.
template <class Body>
void for_adjacent(std::span<const int32_t> ids, Body body) {
  for (size_t i = 0, run = 0; i < ids.size(); ++i) {
    if (i + 1 < ids.size() && ids[i + 1] == ids[i] + 1) continue;
    body(ids[run], ids[i] + 1);
    run = i + 1;
  }
}

}  // namespace

BlockStore::BlockStore(const Layout& layout, int64_t summary_bytes, bool tiled_summaries, int capacity)
    : layout(layout),
      summary_bytes(summary_bytes),
      tiled_summaries(tiled_summaries),
      capacity(capacity ? capacity : machine_capacity(layout)),
      block_bytes_(layout.block_bytes()) {
  for (int layer = 0; layer < layout.layers; ++layer) {
    layers_.push_back(
        std::make_unique<Layer>(this->capacity * block_bytes_, this->capacity * summary_bytes * layout.kv_heads));
  }
}

void BlockStore::touch(int layer, std::span<const int32_t> ids) {
  const int64_t fresh = std::ranges::count_if(ids, [&](int id) { return !touched(layer, id); });
  if (fresh == 0) return;
  unchecked_bytes_ += fresh * bytes_per_block();
  if (unchecked_bytes_ >= kCheckEvery) {
    unchecked_bytes_ = 0;
    require_memory(fresh * bytes_per_block() + kCheckEvery);
  }
  Layer& target = *layers_[layer];
  target.blocks.resize(std::max<size_t>(target.blocks.size(), std::ranges::max(ids) + 1));
  for (int id : ids) touched_ += !std::exchange(target.blocks[id].touched, true);
  for_adjacent(ids, [&](int first, int end) { target.rows.will_write(first * block_bytes_, end * block_bytes_); });
}

void BlockStore::forget(std::span<const int32_t> ids, bool zero) {
  for (int layer = 0; layer < layout.layers; ++layer) {
    std::vector<int32_t> written;
    std::ranges::copy_if(ids, std::back_inserter(written), [&](int id) { return touched(layer, id); });
    for (int id : written) touched_ -= std::exchange(layers_[layer]->blocks[id], {}).touched;
    for_adjacent(written, [&](int first, int end) {
      if (!keep_pages_) return layers_[layer]->rows.discard(first * block_bytes_, end * block_bytes_);
      if (zero) std::memset(block(layer, first), 0, (end - first) * block_bytes_);
    });
  }
}

int BlockStore::allocate() {
  if (free_.empty()) {
    if (std::ssize(references_) == capacity) {
      fail<MemoryError>("the cache needs more than the ", capacity, " blocks that this machine's memory could hold");
    }
    references_.push_back(1);
    return static_cast<int>(references_.size()) - 1;
  }
  const int id = free_.extract(free_.begin()).value();
  references_[id] = 1;
  return id;
}

int BlockStore::duplicate(int id) {
  const int32_t copy = allocate();
  try {
    for (int layer = 0; layer < layout.layers; ++layer) {
      if (!touched(layer, id)) continue;
      touch(layer, {&copy, 1});
      std::memcpy(block(layer, copy), block(layer, id), block_bytes_);
      if (summarized(layer, id) == 0) continue;
      for (int head = 0; head < layout.kv_heads; ++head) {
        std::memcpy(summary(layer, copy, head), summary(layer, id, head), summary_bytes);
      }
      set_summarized(layer, copy, summarized(layer, id));
    }
  } catch (...) {
    release({&copy, 1});
    throw;
  }
  return copy;
}

void BlockStore::release(std::span<const int32_t> ids) {
  std::vector<int32_t> unused;
  std::ranges::copy_if(ids, std::back_inserter(unused), [&](int id) { return --references_[id] == 0; });
  forget(unused, false);
  free_.insert(unused.begin(), unused.end());
  holds_free_pages_ |= !unused.empty();
}

void BlockStore::release_free_pages() {
  for_adjacent(std::vector(free_.begin(), free_.end()), [&](int64_t first, int64_t end) {
    for (const auto& layer : layers_) {
      if (keep_pages_) layer->rows.discard(first * block_bytes_, end * block_bytes_);
      for (int64_t at = 0; at < int64_t{layout.kv_heads} * capacity && !layer->blocks.empty(); at += capacity) {
        layer->summaries.discard((at + first) * summary_bytes, (at + end) * summary_bytes);
      }
    }
  });
  holds_free_pages_ = false;
}

int64_t BlockStore::bytes() const { return touched_ * bytes_per_block(); }

}  // namespace skv
