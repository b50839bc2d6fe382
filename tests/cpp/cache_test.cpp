// Whole calls on random shapes, so that the sanitizers see the store, the selectors and attention at work.
#include "attention/cache.h"

#include <gtest/gtest.h>

#include <random>
#include <thread>

#include "floats.h"
#include "kernels/dispatch.h"
#include "runtime/pool.h"
#include "store/snapshot.h"

namespace skv {
namespace {

// A random layout and selector, and the calls that fill and decode a cache of that kind.
struct Case {
  explicit Case(int seed) : random(seed) {
    const int kv_heads = pick({1, 2, 3}), anchor = seed % 7;
    const Format format{seed % 5};
    layout = {1,
              kv_heads,
              kv_heads * pick({1, 3, 5}),
              pick({8, 40, 64, 256}),
              pick({3, 32, 100, 200}),
              format,
              Format{pick({0, 3, 4})},
              is_quantized(format) && pick({0, 1}) == 1};
    options = {Anchor{anchor}, anchor < 2 ? 1 : 2, pick({0, 1}) == 1, 1, pick({1, 3}), 0};
    params.top_blocks = 1;
  }

  int pick(std::initializer_list<int> choices) { return choices.begin()[random() % choices.size()]; }

  template <class Body>
  static void run(Pool& pool, Cache& cache, Body body) {
    pool.run([&](Team& team) {
      std::lock_guard lock(cache.store().mutex);
      body(team);
    });
  }

  void prefill(Pool& pool, Cache& cache, const Batch& batch, int count, std::mt19937& source) const {
    const Floats rows(source, {1, count, layout.kv_heads, layout.head_dim});
    const Floats scores(source, {1, 1000, layout.q_heads});
    run(pool, cache, [&](Team& team) {
      cache.write(team, batch, 0, rows.view, rows.view, count, false);
      cache.add_importance(team, batch, 0, scores.view, 0);
    });
  }

  // The outputs of some decode steps, whose inputs depend only on `seed`.
  std::vector<float> generate(Pool& pool, Cache& cache, const Batch& batch, int seed) const {
    std::mt19937 source(seed);
    std::vector<float> outputs;
    prefill(pool, cache, batch, 2, source);
    for (int i = 0; i < 5; ++i) {
      const Floats q(source, {1, layout.q_heads, layout.head_dim}), out(source, {1, layout.q_heads, layout.head_dim});
      const Floats row(source, {1, layout.kv_heads, layout.head_dim});
      const DecodeArguments step{.q = q.view, .k = row.view, .v = row.view, .out = out.view, .params = params};
      run(pool, cache, [&](Team& team) { cache.decode(team, batch, step); });
      outputs.insert(outputs.end(), out.values.begin(), out.values.end());
    }
    return outputs;
  }

  std::mt19937 random;
  Layout layout;
  SelectorOptions options;
  SelectionParams params;
};

void restore(const Sequence& source, Cache& cache, const Batch& batch) {
  cache.claim(batch, 0, source.layers[0].length, true);
  const int block_len = source.layout().block_len;
  for (const Part part : {Part::ROWS, Part::SUMMARIES, Part::IMPORTANCE, Part::ANCHORS}) {
    std::vector<uint8_t> bytes(blocks_with(source, 0, part, block_len) * part_bytes(source, part, block_len));
    if (bytes.empty()) continue;
    copy_out(source, 0, part, 0, bytes, block_len);
    copy_in(*batch.sequences[0], 0, part, 0, bytes, block_len);
  }
  if (source.layout().transform) set_exact_rows(*batch.sequences[0], 0, exact_rows(source, 0));
}

TEST(Cache, ACopyOnAnotherThreadAndARestoredSnapshotContinueAsTheOriginal) {
  Pool pool(3), other_pool(3);
  for (int seed = 0; seed < 35; ++seed) {
    use_isa(available_isas()[seed % available_isas().size()]);
    Case test(seed);
    Cache cache(test.layout, test.options, 1000), other(test.layout, test.options, 1000);
    const Batch original{.sequences = {cache.new_sequence(true)}}, restored{.sequences = {other.new_sequence(true)}};
    Sequence& sequence = *original.sequences[0];
    test.prefill(pool, cache, original, test.pick({1, 127, 650, 830}), test.random);
    test.generate(pool, cache, original, 0);
    sequence.truncate(sequence.layers[0].length - test.pick({0, 3, 7}));
    restore(sequence, other, restored);

    const Batch copy{.sequences = {std::make_shared<Sequence>(sequence)}};
    std::vector<float> from_copy;
    std::thread thread([&] { from_copy = test.generate(other_pool, cache, copy, 1); });
    const std::vector<float> expected = test.generate(pool, cache, original, 1);
    thread.join();
    EXPECT_EQ(from_copy, expected) << "seed " << seed;
    EXPECT_EQ(test.generate(pool, other, restored, 1), expected) << "seed " << seed;
  }
  use_isa(available_isas().back());
}

}  // namespace
}  // namespace skv
