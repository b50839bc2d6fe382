// What saved files need from the cache and the pool. python/sparse_kv/cache/io/layer.py checks what goes in.
#include <pybind11/stl.h>

#include <future>

#include "base/errors.h"
#include "base/sketch_layout.h"
#include "bindings/structs.h"
#include "bindings/task.h"
#include "store/snapshot.h"

namespace skv {
namespace {

// A Picks: the layer that made it, its range's four fields, and each KV head's positions.
using PicksTuple = std::tuple<int, int, int, int, bool, std::vector<std::vector<int32_t>>>;
using PreselectionTuple = std::pair<std::vector<int32_t>, int>;

std::span<uint8_t> bytes_of(const py::buffer_info& buffer) {
  if (buffer.ndim != 1 || buffer.strides[0] != 1) fail<ValueError>("a buffer needs to be plain bytes");
  return {static_cast<uint8_t*>(buffer.ptr), static_cast<size_t>(buffer.size)};
}

template <class Body>
auto locked(const Sequence& sequence, Body body) {
  py::gil_scoped_release release;
  std::lock_guard lock(sequence.store().mutex);
  return body();
}

auto selection_state(const Sequence& sequence, int layer) {
  return locked(sequence, [&] {
    const LayerState& state = sequence.layers.at(layer);
    std::tuple<int, std::optional<PicksTuple>, std::optional<PreselectionTuple>> out{state.steps, {}, {}};
    if (const Picks& picks = state.picks; picks.made_by >= 0) {
      const AttendRange& range = picks.range;
      std::get<1>(out) = {picks.made_by, range.sink_end,   range.window_begin,
                          range.tokens,  range.has_budget, picks.per_head};
    }
    if (state.preselection) std::get<2>(out) = {state.preselection->blocks, state.preselection->end};
    return out;
  });
}

void resume(Sequence& sequence, int layer, int steps, const std::optional<PicksTuple>& picks) {
  locked(sequence, [&] {
    LayerState& state = sequence.layers.at(layer);
    state.steps = steps;
    state.picks = {};
    if (!picks) return;
    const auto& [made_by, sink_end, window_begin, tokens, has_budget, per_head] = *picks;
    state.picks.made_by = made_by;
    state.picks.range = {sink_end, window_begin, tokens, has_budget};
    state.picks.per_head = per_head;
  });
}

// Whether every channel number in the sketches is in range. The kernels index the query by them.
bool valid_sketches(const Layout& layout, const py::buffer& tiles) {
  const int dim = layout.dim(), width = sketch_width(layout.block_len), size = sketch_bytes(dim, width);
  const py::buffer_info buffer = tiles.request();
  for (std::span<uint8_t> left = bytes_of(buffer); std::ssize(left) >= size; left = left.subspan(size)) {
    const int last = (sketch_channels(dim) - 1) / kSpanSlots * kSpanSlots;  // any byte is right in a whole span
    const auto chosen = left.subspan(sketch_channel_offset(dim, width) + last, sketch_channels(dim) - last);
    if (span_begin(last) + std::ranges::max(chosen) >= dim) return false;
  }
  return true;
}

// A place in a pool's queue at which a Python thread does the work, so that workers need not take the GIL.
class Turn {
 public:
  // Returns the task, to be submitted once. The task blocks the pool from when it starts until `end`.
  Task task() {
    auto begun = std::make_shared<std::promise<void>>();
    begun_ = begun->get_future();
    return TaskBuilder().finish([begun, ended = ended_.get_future().share()](Team&) {
      begun->set_value();
      ended.wait();
    });
  }

  // Waits for the task to start. Returns false if the task is dropped without having run.
  bool wait() {
    py::gil_scoped_release release;
    try {
      begun_.get();
      return true;
    } catch (const std::future_error&) {
      return false;
    }
  }

  void end() { ended_.set_value(); }

 private:
  std::future<void> begun_;
  std::promise<void> ended_;
};

}  // namespace

void bind_saved(py::module_& module) {
  py::class_<Turn>(module, "Turn")
      .def(py::init<>())
      .def("task", &Turn::task)
      .def("wait", &Turn::wait)
      .def("end", &Turn::end);

  module.def("part_bytes", [](const Sequence& sequence, int part, int block_len) {
    return part_bytes(sequence, Part{part}, block_len);
  });
  module.def("blocks_with", [](const Sequence& sequence, int layer, int part, int block_len) {
    return locked(sequence, [&] { return blocks_with(sequence, layer, Part{part}, block_len); });
  });
  module.def("copy_out", [](const Sequence& sequence, int layer, int part, int first, const py::buffer& target,
                            int block_len) {
    const py::buffer_info buffer = target.request(true);
    locked(sequence, [&, bytes = bytes_of(buffer)] { copy_out(sequence, layer, Part{part}, first, bytes, block_len); });
  });
  module.def("copy_in", [](Sequence& sequence, int layer, int part, int first, const py::buffer& source,
                           int block_len) {
    const py::buffer_info buffer = source.request();
    locked(sequence, [&, bytes = bytes_of(buffer)] { copy_in(sequence, layer, Part{part}, first, bytes, block_len); });
  });
  module.def("exact_rows", [](const Sequence& sequence, int layer) {
    const ExactCopy copy = locked(sequence, [&] { return exact_rows(sequence, layer); });
    return py::make_tuple(py::bytes(copy.sink), py::bytes(copy.recent));
  });
  module.def("set_exact_rows", [](Sequence& sequence, int layer, std::string sink, std::string recent) {
    locked(sequence, [&] { set_exact_rows(sequence, layer, {std::move(sink), std::move(recent)}); });
  });
  module.def("selection_state", &selection_state);
  module.def("resume", &resume);
  module.def("valid_sketches", &valid_sketches);
}

}  // namespace skv
