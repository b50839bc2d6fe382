#include "attention/gather_misses.h"

#include <algorithm>
#include <cstring>

#include "base/errors.h"
#include "base/hot_row.h"
#include "base/prefetch.h"
#include "runtime/doorbell.h"

namespace skv {
namespace {

// Rows between the one being prefetched and the one being copied.
constexpr int kAhead = 12;

// Copies stored rows into the GPU's row format (base/hot_row.h). A row takes a few dozen nanoseconds, so all that the
// layout implies is worked out once.
class RowGatherer {
 public:
  RowGatherer(const Batch& batch, int layer)
      : batch_(batch),
        layout_(batch.sequences[0]->layout()),
        parts_(hot_row(layout_)),
        layer_(layer),
        k_bytes_(layout_.k_bytes()),
        pair_bytes_(layout_.pair_bytes()),
        block_bytes_(layout_.block_bytes()),
        blocks_(batch.sequences[0]->store().block(layer, 0)) {}

  int64_t row_bytes() const { return parts_.bytes; }

  // Copies one gather chunk. Every row's first line is prefetched at once, so that the page-table walks overlap.
  void fill(const MissedRow* missed, int count, uint8_t* out) const {
    Source sources[kGatherChunk];
    prefetch<Level::kFirst>(missed, count * sizeof(MissedRow));
    for (int i = 0; i < count; ++i) prefetch((sources[i] = locate(missed[i])).pair);
    for (int next = 0; next < count + kAhead; ++next) {
      if (next < count) {
        prefetch<Level::kFirst>(sources[next].pair, pair_bytes_);
        if (sources[next].mean) prefetch<Level::kFirst>(sources[next].mean, parts_.bytes - parts_.mean);
      }
      if (next >= kAhead) copy(sources[next - kAhead], out + (next - kAhead) * row_bytes());
    }
  }

 private:
  // Where a row and its key mean lie in the store.
  struct Source {
    const uint8_t *pair, *mean;
    bool exact;  // `mean` is the key itself, in float16
  };

  Source locate(MissedRow missed) const {
    const uint32_t row = missed.head, position = missed.position, block_len = layout_.block_len;
    const uint32_t b = batch_.size() == 1 ? 0 : row / layout_.kv_heads, head = row - b * layout_.kv_heads;
    if (b >= batch_.sequences.size() || head >= static_cast<uint32_t>(layout_.kv_heads) ||
        position >= static_cast<uint32_t>(batch_.sequences[b]->layers[layer_].length)) {
      fail<RuntimeError>("the GPU asked for token ", missed.position, ", which is not stored");
    }
    const Sequence& sequence = *batch_.sequences[b];
    const uint8_t* block = blocks_ + sequence.table()[position / block_len] * block_bytes_;
    Source source{block + (int64_t{head} * block_len + position % block_len) * pair_bytes_, nullptr, false};
    if (!layout_.transform) return source;
    const ExactRows& exact = sequence.layers[layer_].exact;
    source.exact = exact.holds(position, position + 1);
    source.mean =
        source.exact ? exact.row(head, position) : block + layout_.mean_offset(head, position % block_len / kTile);
    return source;
  }

  void copy(const Source& source, uint8_t* row) const {
    if (parts_.value == k_bytes_) {
      std::memcpy(row, source.pair, pair_bytes_);
    } else {
      std::memcpy(row, source.pair, k_bytes_);
      std::memcpy(row + parts_.value, source.pair + k_bytes_, pair_bytes_ - k_bytes_);
    }
    if (source.mean) std::memcpy(row + parts_.mean, source.mean, parts_.bytes - parts_.mean);
    if (source.exact) std::memset(row, 0, k_bytes_);  // nothing is left to add to the mean
  }

  const Batch& batch_;
  const Layout layout_;
  const HotRow parts_;
  const int layer_, k_bytes_, pair_bytes_;
  const int64_t block_bytes_;
  const uint8_t* const blocks_;
};

// Calls body(chunk) for each gather chunk. Thread t starts with chunks t, t + threads, and so on, at every step.
template <class Body>
void for_gather_chunks(Team& team, int rows, Body body) {
  const int chunks = static_cast<int>(ceil_div(rows, kGatherChunk)), threads = team.size();
  const int each = static_cast<int>(ceil_div(chunks, threads));
  team.for_each(threads * each, [=](int i) {
    if (const int chunk = i % each * threads + i / each; chunk < chunks) body(chunk);
  });
}

}  // namespace

void gather_misses(Team& team, const Batch& batch, int layer, Doorbell& doorbell, Clock::duration timeout) {
  const RowGatherer gatherer(batch, layer);
  const StagingBuffer staging = doorbell.staging;
  const int64_t chunk_bytes = kGatherChunk * gatherer.row_bytes();
  // A core has only so many misses in flight, and a write to a line that it does not own is one. So while the GPU
  // selects, each thread takes ownership of the chunks that it is likely to fill.
  for_gather_chunks(team, latest_miss_count(doorbell), [&](int chunk) {
    if (!misses_posted(doorbell)) prefetch_to_write(staging.rows + chunk * chunk_bytes, chunk_bytes);
  });
  const int count = await_misses(team, doorbell, timeout);
  for_gather_chunks(team, count, [&](int chunk) {
    const int first = chunk * kGatherChunk;
    gatherer.fill(staging.missed + first, std::min(kGatherChunk, count - first), staging.rows + chunk * chunk_bytes);
    std::atomic_ref(staging.ready_flags[chunk].ready).store(1, std::memory_order_release);
  });
}

}  // namespace skv
