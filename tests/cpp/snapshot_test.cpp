// Copies between block sizes, compared with caches that were given the same tokens directly.
#include "store/snapshot.h"

#include <gtest/gtest.h>

#include "attention/cache.h"
#include "base/errors.h"
#include "floats.h"

namespace skv {
namespace {

using Bytes = std::vector<uint8_t>;
constexpr int kHeads = 2, kHeadDim = 40, kCapacity = 200;

// A one-layer cache with one sequence.
struct Filled {
  Filled(int block_len, bool transform, Anchor anchor = Anchor::SKETCH)
      : cache({1, kHeads, kHeads, kHeadDim, block_len, Format::Q8_0, Format::Q4_0, transform},
              {anchor, 1, false, 1, 1, 0}, kCapacity),
        batch{.sequences = {cache.new_sequence(true)}} {}

  Sequence& sequence() const { return *batch.sequences[0]; }

  // Appends `count` tokens, of which the first ones depend only on `seed`.
  void write(int count, int seed = 0) {
    std::mt19937 key_source(2 * seed), value_source(2 * seed + 1);
    const Floats keys(key_source, {1, count, kHeads, kHeadDim}), values(value_source, {1, count, kHeads, kHeadDim});
    cache.write(team, batch, 0, keys.view, values.view, count, false);
  }

  void summarize() { cache.summarize(team, batch); }
  void claim(int count) { cache.claim(batch, 0, count, true); }

  SerialTeam team;
  Cache cache;
  Batch batch;
};

Bytes saved(const Sequence& sequence, Part part, int block_len) {
  const int64_t each = part_bytes(sequence, part, block_len);
  Bytes bytes(blocks_with(sequence, 0, part, block_len) * each, 0xff);
  for (int first = 0; first * each < std::ssize(bytes); first += 3) {
    const std::span rest = std::span(bytes).subspan(first * each);
    copy_out(sequence, 0, part, first, rest.first(std::min(3 * each, std::ssize(rest))), block_len);
  }
  return bytes;
}

void load(Sequence& sequence, Part part, const Bytes& bytes, int block_len, int first = 0, int end = INT32_MAX) {
  const int64_t each = part_bytes(sequence, part, block_len);
  for (; first < end && first * each < std::ssize(bytes); ++first) {
    copy_in(sequence, 0, part, first, std::span(bytes).subspan(first * each, each), block_len);
  }
}

bool tiled(int a, int b) { return a % kTile == 0 && b % kTile == 0; }

// Calls body(the store's block length, the file's, whether with the transform) for each pair that can be converted.
template <class Body>
void for_pairs(Body body) {
  for (const int own : {32, 128, 200, 256, 1024}) {
    for (const int file : {32, 128, 200, 256, 1024}) {
      for (const bool transform : {false, true}) {
        SCOPED_TRACE(testing::Message() << "store " << own << ", file " << file << ", transform " << transform);
        if (!transform || own == file || tiled(own, file)) body(own, file, transform);
      }
    }
  }
}

TEST(Snapshot, RowsConvertToWhatTheOtherBlockSizeStoresDirectly) {
  for_pairs([](int own, int file, bool transform) {
    for (const int length : {1, 128, 1024, 1333}) {
      Filled direct(own, transform), in_file(file, transform), loaded(own, transform);
      direct.write(length), in_file.write(length);
      const Bytes bytes = saved(in_file.sequence(), Part::ROWS, file);
      EXPECT_TRUE(saved(direct.sequence(), Part::ROWS, file) == bytes) << length;
      loaded.claim(length);
      load(loaded.sequence(), Part::ROWS, bytes, file);
      EXPECT_TRUE(saved(loaded.sequence(), Part::ROWS, own) == saved(direct.sequence(), Part::ROWS, own)) << length;
      EXPECT_EQ(loaded.cache.store().free_blocks(), kCapacity - ceil_div(length, own));
    }
  });
}

TEST(Snapshot, NothingPastTheLengthIsSavedOrLoaded) {
  for_pairs([](int own, int file, bool transform) {
    Filled rewound(own, transform), in_file(file, transform), direct(own, transform), loaded(own, transform);
    rewound.write(1100), in_file.write(1100), direct.write(384);
    loaded.claim(384);
    load(loaded.sequence(), Part::ROWS, saved(in_file.sequence(), Part::ROWS, file), file, 0, ceil_div(384, file));
    EXPECT_EQ(loaded.cache.store().bytes(), direct.cache.store().bytes());
    rewound.sequence().truncate(384), in_file.sequence().truncate(384);
    EXPECT_TRUE(saved(loaded.sequence(), Part::ROWS, own) == saved(rewound.sequence(), Part::ROWS, own));
    EXPECT_TRUE(saved(rewound.sequence(), Part::ROWS, file) == saved(in_file.sequence(), Part::ROWS, file));
  });
}

TEST(Snapshot, SketchesConvertAlsoFromAndToPartlySummarizedBlocks) {
  for_pairs([](int own, int file, bool transform) {
    if (!tiled(own, file)) return;
    constexpr int kLength = 1450;
    Filled direct(own, transform), in_file(file, transform), loaded(own, transform);
    direct.write(kLength), in_file.write(kLength);
    EXPECT_EQ(blocks_with(direct.sequence(), 0, Part::SUMMARIES, file), 0);
    direct.summarize(), in_file.summarize();
    const Bytes bytes = saved(in_file.sequence(), Part::SUMMARIES, file);
    EXPECT_EQ(blocks_with(direct.sequence(), 0, Part::SUMMARIES, file), kLength / file);
    EXPECT_TRUE(saved(direct.sequence(), Part::SUMMARIES, file) == bytes);

    loaded.claim(kLength);
    load(loaded.sequence(), Part::ROWS, saved(in_file.sequence(), Part::ROWS, file), file);
    load(loaded.sequence(), Part::SUMMARIES, bytes, file);
    EXPECT_EQ(blocks_with(loaded.sequence(), 0, Part::SUMMARIES, kTile) * kTile, kLength / file * file);
    loaded.summarize();
    EXPECT_TRUE(saved(loaded.sequence(), Part::SUMMARIES, kTile) == saved(direct.sequence(), Part::SUMMARIES, kTile));
  });
}

TEST(Snapshot, SketchesDoNotCountAfterAGapOrPastTheLength) {
  Filled source(128, false), gapped(1024, false), shorter(256, false);
  source.write(1024), source.summarize();
  const Bytes tiles = saved(source.sequence(), Part::SUMMARIES, 128);
  gapped.claim(1024);
  load(gapped.sequence(), Part::SUMMARIES, tiles, 128, 0, 2);
  load(gapped.sequence(), Part::SUMMARIES, tiles, 128, 3);
  EXPECT_EQ(blocks_with(gapped.sequence(), 0, Part::SUMMARIES, 128), 2);
  Bytes third(tiles.size() / 8);
  EXPECT_THROW(copy_out(gapped.sequence(), 0, Part::SUMMARIES, 2, third, 128), RuntimeError);

  shorter.claim(400);
  load(shorter.sequence(), Part::SUMMARIES, saved(source.sequence(), Part::SUMMARIES, 1024), 1024);
  EXPECT_EQ(shorter.cache.store().summarized(0, shorter.sequence().table()[1]), 128);
}

TEST(Snapshot, AppendingToASharedPrefixLeavesTheOtherSequenceAlone) {
  for_pairs([](int own, int file, bool transform) {
    if (transform && !tiled(own, file)) return;  // the prefix would end inside a tile
    constexpr int kPrefix = 384, kLength = 1450;
    Filled in_file(file, transform), direct(own, transform), loaded(own, transform);
    in_file.write(kLength), direct.write(kLength), in_file.summarize(), direct.summarize();
    loaded.write(kPrefix), loaded.write(700, 1), loaded.summarize();
    const Sequence other(loaded.sequence());
    const Bytes rows = saved(other, Part::ROWS, own), sketches = saved(other, Part::SUMMARIES, own);

    loaded.sequence().truncate(kPrefix);
    loaded.claim(kLength - kPrefix);
    load(loaded.sequence(), Part::ROWS, saved(in_file.sequence(), Part::ROWS, file), file, kPrefix / file);
    if (tiled(own, file)) {
      load(loaded.sequence(), Part::SUMMARIES, saved(in_file.sequence(), Part::SUMMARIES, file), file, kPrefix / file);
      EXPECT_EQ(blocks_with(loaded.sequence(), 0, Part::SUMMARIES, file), kLength / file);
    }
    loaded.summarize();
    for (const Part part : {Part::ROWS, Part::SUMMARIES}) {
      EXPECT_TRUE(saved(loaded.sequence(), part, own) == saved(direct.sequence(), part, own));
    }
    EXPECT_TRUE(saved(other, Part::ROWS, own) == rows);
    EXPECT_TRUE(saved(other, Part::SUMMARIES, own) == sketches);
    EXPECT_EQ(loaded.sequence().table()[0] == other.table()[0], own <= kPrefix / file * file);
  });
}

TEST(Snapshot, ACopiedBlockKeepsItsSummariesUntilItsRowsAreReplaced) {
  for (const int file : {128, 1024}) {
    Filled test(1024, false), different(1024, false);
    test.write(700), test.summarize(), different.write(701, 1);
    const Sequence other(test.sequence());
    test.write(1);
    EXPECT_NE(test.sequence().table()[0], other.table()[0]);
    EXPECT_EQ(blocks_with(test.sequence(), 0, Part::SUMMARIES, 128), 5);
    EXPECT_TRUE(saved(test.sequence(), Part::SUMMARIES, 128) == saved(other, Part::SUMMARIES, 128));
    load(test.sequence(), Part::ROWS, saved(different.sequence(), Part::ROWS, file), file);
    EXPECT_EQ(blocks_with(test.sequence(), 0, Part::SUMMARIES, 128), 0);
  }
}

TEST(Snapshot, RefusesWhatCannotChangeItsBlockSize) {
  const auto refused = [](Filled&& test, Part part, int file) {
    test.write(300);
    EXPECT_THROW(part_bytes(test.sequence(), part, file), ValueError);
    EXPECT_THROW(blocks_with(test.sequence(), 0, part, file), ValueError);
    EXPECT_THROW(copy_out(test.sequence(), 0, part, 0, {}, file), ValueError);
    EXPECT_THROW(copy_in(test.sequence(), 0, part, 0, {}, file), ValueError);
  };
  refused({128, false}, Part::ROWS, 0);
  refused({128, true}, Part::ROWS, 200);
  refused({32, true}, Part::ROWS, 128);
  refused({128, false}, Part::SUMMARIES, 32);
  refused({200, false}, Part::SUMMARIES, 128);
  refused({128, false, Anchor::QUEST}, Part::SUMMARIES, 256);
  refused({128, false}, Part::IMPORTANCE, 256);
  refused({128, false}, Part::ANCHORS, 256);
}

}  // namespace
}  // namespace skv
