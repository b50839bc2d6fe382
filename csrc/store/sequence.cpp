#include "store/sequence.h"

#include <algorithm>
#include <utility>

#include "base/errors.h"

namespace skv {

Sequence::Sequence(std::shared_ptr<BlockStore> store, std::shared_ptr<Importance> importance, bool own_blocks)
    : layers(store->layout.layers),
      store_(std::move(store)),
      importance_(std::move(importance)),
      own_blocks_(own_blocks) {}

Sequence::Sequence(const Sequence& other)
    : layers(other.layers),
      usage(other.usage),
      store_(other.store_),
      importance_(other.own_blocks_ ? std::make_shared<Importance>(*other.importance_) : other.importance_),
      own_blocks_(other.own_blocks_),
      table_(other.table_),
      listed_(other.listed_) {
  if (!own_blocks_) return;
  for (int id : table_) store_->retain(id);
}

Sequence::~Sequence() {
  if (!own_blocks_) return;
  std::lock_guard lock(store_->mutex);
  store_->release(table_);
}

void Sequence::set_table(const View& table, int64_t length) {
  const int block_len = layout().block_len;
  if (length > table.shape[0] * block_len) {
    fail<ValueError>("block_table has ", table.shape[0], " blocks of ", block_len, " tokens, and ", length,
                     " tokens need ", ceil_div(length, block_len));
  }
  const int64_t blocks = ceil_div(length, block_len), known = std::min(blocks, std::ssize(table_));
  const bool same = known > 0 && table.stride[0] == sizeof(int32_t) &&
                    std::equal(table_.data(), table_.data() + known, &table.at<int32_t>(0));
  for (int64_t i = same ? known : 0; i < blocks; ++i) {
    const int32_t id = table.at<int32_t>(i);
    if (id < 0 || id >= store_->capacity) {
      fail<ValueError>("block_table has ", id, " at entry ", i, ", and needs 0 to ", store_->capacity - 1,
                       " (max_block_num is ", store_->capacity, ")");
    }
    if (i < std::ssize(table_) && table_[i] != id) {  // another sequence has taken this row of the batch
      for (; std::ssize(table_) > i; table_.pop_back()) listed_[table_.back()] = false;
      for (LayerState& state : layers) state = {};
    }
    if (i < std::ssize(table_)) continue;
    if (id >= std::ssize(listed_)) listed_.resize(id + 1);
    if (listed_[id])
      fail<ValueError>("block_table has ", id, " again at entry ", i, ", and a row needs distinct blocks");
    table_.push_back(id);
    listed_[id] = true;
  }
}

void Sequence::reserve(int layer, int begin, int end) {
  if (begin == end) return;
  const int first = begin / layout().block_len, last = static_cast<int>(ceil_div(end, layout().block_len));
  if (own_blocks_) {
    while (std::ssize(table_) < last) table_.push_back(store_->allocate());
    for (int i = first; i < last; ++i) {
      if (!store_->shared(table_[i])) continue;
      const int32_t original = std::exchange(table_[i], store_->duplicate(table_[i]));
      store_->release({&original, 1});
    }
  }
  store_->touch(layer, std::span(table_).subspan(first, last - first));
}

void Sequence::advance(int layer, int begin, int end) {
  const int block_len = layout().block_len;
  if (begin < layers[layer].length) rewind(layer, begin);
  for (int position = begin; position < end; position += block_len - position % block_len) {
    const int id = table_[position / block_len];
    store_->set_summarized(layer, id,
                           std::min(store_->summarized(layer, id), layout().tile_begin(position) % block_len));
    importance_->forget(layer, importance_key(position / block_len), position % block_len);
  }
  layers[layer].length = end;
}

void Sequence::start_prompt(int layer) {
  layers[layer].steps = 0;
  layers[layer].picks.made_by = -1;
}

void Sequence::rewind(int layer, int length) {
  LayerState& state = layers[layer];
  if (length >= state.length) return;
  state.length = length;
  state.exact.truncate(length);
  start_prompt(layer);
  if (state.preselection && int64_t{state.preselection->end} * layout().block_len > length) {
    state.preselection.reset();
  }
}

void Sequence::truncate(int length) {
  for (int layer = 0; layer < layout().layers; ++layer) rewind(layer, length);
  const int64_t kept = ceil_div(length, layout().block_len);
  if (!own_blocks_ || kept >= std::ssize(table_)) return;
  store_->release(std::span(table_).subspan(kept));
  table_.resize(kept);
}

int64_t Sequence::bytes() const {
  int64_t total = own_blocks_ ? importance_->bytes() : 0;
  for (const LayerState& state : layers) total += state.exact.bytes();
  return total;
}

}  // namespace skv
