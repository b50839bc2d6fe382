#include "store/head_rows.h"

#include <algorithm>

namespace skv {
namespace {

using RowPointers = const uint8_t * [HeadRows::kMaxPositions + kRowPadding];

void pad(RowPointers& rows, int count) { std::fill_n(rows + count, kRowPadding, rows[count - 1]); }

// Memory delivers more to several streams than to one, so a long run is taken from its four quarters in turn.
template <class T>
void interleave(T* items, int count) {
  T run[HeadRows::kMaxPositions];
  std::copy_n(items, count, run);
  for (int i = 0, quarter = count / 4; i < quarter; ++i) {
    for (int stream = 0; stream < 4; ++stream) items[4 * i + stream] = run[stream * quarter + i];
  }
}

}  // namespace

HeadRows::HeadRows(const Sequence& sequence, int layer, int head, const Query& query)
    : sequence_(sequence),
      layout_(sequence.layout()),
      query_(query),
      layer_(layer),
      head_(head),
      first_query_(head * layout_.group()),
      queries_(layout_.group()) {}

HeadRows HeadRows::member(int index) const {
  HeadRows some = *this;
  some.first_query_ += index;
  some.queries_ = 1;
  return some;
}

// Gives each row the product of the queries with its tile's mean, computed once per tile.
void HeadRows::add_means(Positions positions, bool interleaved, RowList& rows) const {
  thread_local std::vector<float> scratch;
  RowPointers means;
  uint16_t tile_of[kMaxPositions];
  int tiles = 0;
  for (int i = 0, end = 0; i < rows.count; ++i) {
    if (const int position = positions[i]; position >= end) {
      end = layout_.tile_end(position);
      means[tiles++] = sequence_.block(layer_, position / layout_.block_len) +
                       layout_.mean_offset(head_, position % layout_.block_len / kTile);
    }
    tile_of[i] = static_cast<uint16_t>(tiles - 1);
  }
  if (interleaved) interleave(tile_of, rows.count);
  pad(means, tiles);
  scratch.resize(2 * queries_ * kMaxPositions);
  float *products = scratch.data(), *bias = products + queries_ * kMaxPositions;
  Queries uncapped = query_.plain(first_query_, queries_);
  uncapped.softcap = 0;
  kernels().score({means, tiles, rows.dim, Format::FP16}, uncapped, products, tiles);
  for (int g = 0; g < queries_; ++g) {
    for (int i = 0; i < rows.count; ++i) bias[g * rows.count + i] = products[g * tiles + tile_of[i]];
  }
  rows.bias = bias;
  rows.stride = rows.count;
}

// Calls body(rows, queries, index of the first position, whether the rows are rotated) for the rows in
// blocks, and for the exact ones before and after them.
template <class Visit>
void HeadRows::visit(Positions positions, Use use, Visit body) const {
  const ExactRows& exact = sequence_.layers[layer_].exact;
  const int count = static_cast<int>(positions.size()), dim = layout_.dim(), block_len = layout_.block_len;
  const auto index_of = [&](int position) {
    return static_cast<int>(std::ranges::lower_bound(positions, position) - positions.begin());
  };
  const int first = index_of(exact.sink_end()), last = std::max(first, index_of(exact.recent_begin()));
  RowPointers pointers;
  if (first < last) {
    const int64_t pair_bytes = layout_.pair_bytes(), block_bytes = layout_.block_bytes();
    const uint8_t* head_rows = sequence_.store().block(layer_, 0) + layout_.row_offset(head_, 0);
    const int32_t* table = sequence_.table().data();
    // Division by a reciprocal that is exact for these ranges; a branch per new block would be mispredicted.
    const uint64_t reciprocal = UINT64_MAX / (2 * block_len) + 1;
    const bool run = positions[last - 1] - positions[first] == last - 1 - first;
    for (int i = first; i < last;) {
      const int64_t block = static_cast<int64_t>(static_cast<__uint128_t>(2 * positions[i]) * reciprocal >> 64);
      const int64_t token = positions[i] - block * block_len;
      const uint8_t* row = head_rows + table[block] * block_bytes + token * pair_bytes;
      pointers[i++ - first] = row;
      if (!run) continue;
      for (const int end = std::min<int64_t>(last, i + block_len - token - 1); i < end; ++i)
        pointers[i - first] = row += pair_bytes;
    }
    const bool interleaved = run && use == Use::kAttend;  // the one use that has no order
    if (interleaved) interleave(pointers, last - first);
    pad(pointers, last - first);
    RowList rows{pointers, last - first, dim, layout_.k_format, layout_.v_format, layout_.k_bytes()};
    rows.scattered = !run;
    if (layout_.transform && use != Use::kAttendScored) {
      add_means(positions.subspan(first, last - first), interleaved, rows);
    }
    body(rows, layout_.transform ? query_.rotated(first_query_, queries_) : query_.plain(first_query_, queries_), first,
         layout_.transform);
  }
  for (const Run run : {Run{0, first}, Run{last, count}}) {
    if (run.begin == run.end) continue;
    for (int i = run.begin; i < run.end; ++i) pointers[i - run.begin] = exact.row(head_, positions[i]);
    pad(pointers, run.end - run.begin);
    body(RowList{pointers, run.end - run.begin, dim, Format::FP16, Format::FP16, 2 * dim},
         query_.plain(first_query_, queries_), run.begin, false);
  }
}

void HeadRows::score(Positions positions, float* out, int64_t stride) const {
  for (size_t done = 0; done < positions.size(); done += kMaxPositions) {
    visit(positions.subspan(done, std::min<size_t>(kMaxPositions, positions.size() - done)), Use::kScore,
          [&](const RowList& rows, const Queries& queries, int first, bool) {
            kernels().score(rows, queries, out + done + first, stride);
          });
  }
}

void HeadRows::attend(Positions positions, const float* scores, const SoftmaxState& state) const {
  const auto rotate_state = [&] {
    for (int g = 0; g < queries_; ++g) kernels().rotate(state.weighted + g * layout_.dim(), layout_.dim());
  };
  const Use use = scores ? Use::kAttendScored : Use::kAttend;
  visit(positions, use, [&](RowList rows, const Queries& queries, int first, bool rotated) {
    if (scores) {
      rows.scores = scores + first;
      rows.stride = std::ssize(positions);
    }
    if (rotated) rotate_state();
    kernels().attend(rows, queries, state);
    if (rotated) rotate_state();
  });
}

}  // namespace skv
