// Tasks for `sparse-kv bench` that no cache offers: the roofline, the scan by itself, and the pool by itself.
#include <algorithm>
#include <thread>

#include "base/prefetch.h"
#include "base/sketch_layout.h"
#include "bindings/task.h"
#include "kernels/kernels.h"
#include "runtime/spin.h"

namespace skv {
namespace {

using Kind = TaskBuilder::Kind;

void keep_busy(Clock::time_point start, std::chrono::duration<double> length) {
  while (Clock::now() - start < length) {
  }
}

Task read_memory(const py::object& tensor, int streams, bool fetch) {
  constexpr int64_t kPerItem = 4 << 20;
  TaskBuilder builder;
  const View bytes = builder.view(tensor, Kind::kBytes, {TaskBuilder::kAny});
  return builder.finish([=](Team& team) {
    team.for_each(static_cast<int>(bytes.shape[0] / kPerItem),
                  [&](int i) { kernels().read(bytes.data + i * kPerItem, kPerItem, streams, fetch); });
  });
}

// Touches every line of the listed rows, and nothing else: what gathering them takes without the arithmetic.
Task read_scattered(const py::object& tensor, const py::object& indices) {
  constexpr int kPerItem = 512, kAhead = 12, kFar = 32;
  TaskBuilder builder;
  const View rows = builder.view(tensor, Kind::kBytes, {TaskBuilder::kAny, TaskBuilder::kAny});
  const View listed = builder.view(indices, Kind::kInt32, {TaskBuilder::kAny});
  return builder.finish([=](Team& team) {
    team.for_each(static_cast<int>(listed.shape[0] / kPerItem), [&](int item) {
      const auto row = [&](int i) { return rows.address(listed.at<int32_t>(item * kPerItem + i)); };
      const int64_t bytes = rows.shape[1];
      for (int i = -kFar; i < kPerItem; ++i) {
        if (i + kFar < kPerItem) prefetch(row(i + kFar));
        if (i + kAhead >= 0 && i + kAhead < kPerItem) prefetch<Level::kFirst>(row(i + kAhead), bytes);
        if (i < 0) continue;
        const volatile uint8_t* data = row(i);
        for (int64_t at = 0; at < bytes + kLine - 1; at += kLine) data[std::min(at, bytes - 1)];
      }
    });
  });
}

// Scans [layers, tiles, bytes] sketches of 128 channels for four query heads, layer by layer. They share their
// results' memory, as a cache's layers do.
Task scan_memory(const py::object& sketches, const py::object& queries) {
  constexpr int kDim = 128, kPerItem = 128;
  TaskBuilder builder;
  const View layers =
      builder.view(sketches, Kind::kBytes, {TaskBuilder::kAny, TaskBuilder::kAny, sketch_bytes(kDim, kTile)});
  const View q = builder.view(queries, Kind::kFloat32, {kHeadTile * kDim});
  const int64_t tiles = layers.shape[1];
  const auto sums = std::make_shared<std::vector<float>>(2 * kHeadTile * tiles);
  const auto levels = std::make_shared<std::vector<uint32_t>>(tiles * kTile);
  return builder.finish([=, tokens = std::vector<int32_t>(kPerItem, kTile)](Team& team) {
    for (int layer = 0; layer < layers.shape[0]; ++layer) {
      team.for_each(static_cast<int>(tiles / kPerItem), [&](int i) {
        const int64_t first = i * kPerItem;
        const uint8_t* list[kPerItem];
        for (int t = 0; t < kPerItem; ++t) list[t] = layers.address(layer, first + t);
        kernels().scan({list, tokens.data(), kPerItem, kDim, kTile}, {&q.at<float>(0), kHeadTile, 0},
                       {&(*sums)[first], &(*sums)[kHeadTile * tiles + first], tiles, &(*levels)[first * kTile]});
      });
    }
  });
}

// Loops with an item of fixed length for each thread. What they take beyond that is waking and joining.
Task busy_loops(int count, double seconds) {
  return TaskBuilder().finish([=](Team& team) {
    for (int i = 0; i < count; ++i) {
      team.for_each(team.size(), [&](int) { keep_busy(Clock::now(), std::chrono::duration<double>(seconds)); });
    }
  });
}

// A team whose driver takes `slowdown` times as long over each item, as an efficiency core would.
class SlowedTeam final : public Team {
 public:
  SlowedTeam(Team& whole, double slowdown) : whole_(whole), slowdown_(slowdown) {}
  int size() const override { return whole_.size(); }

 private:
  void run(int count, Body body, void* context) override {
    whole_.for_each(count, [&, slow = std::this_thread::get_id()](int i) {
      const Clock::time_point start = Clock::now();
      body(context, i);
      if (std::this_thread::get_id() == slow) keep_busy(start, (Clock::now() - start) * slowdown_);
    });
  }

  Team& whole_;
  double slowdown_;
};

Task handicapped(const Task& task, double slowdown) {
  return TaskBuilder().finish([=, work = task.work](Team& team) {
    SlowedTeam slowed(team, slowdown);
    (*work)(slowed);
  });
}

}  // namespace

void bind_probes(py::module_& module) {
  module.def("read_memory", &read_memory);
  module.def("scan_memory", &scan_memory);
  module.def("busy_loops", &busy_loops);
  module.def("read_scattered", &read_scattered);
  module.def("handicapped", &handicapped);
}

}  // namespace skv
