// The cache and its sequences. Methods that do real work return a task.
#include "attention/cache.h"

#include <pybind11/stl.h>

#include "attention/sequence_slots.h"
#include "base/errors.h"
#include "bindings/structs.h"
#include "bindings/task.h"

namespace skv {
namespace {

using Kind = TaskBuilder::Kind;
using CachePtr = std::shared_ptr<Cache>;
constexpr int64_t kAny = TaskBuilder::kAny;

void check_no_none(const SequenceSlots::Sequences& sequences) {
  if (std::ranges::count(sequences, nullptr) > 0) throw py::type_error("sequences holds None, and needs Sequences");
}

// Reads a sparse_kv.core.store.NativeBatch. A caller that accepts slots passes `slots`. If the batch has slots, they
// are left there, and the result's sequences are null until the caller fills them in.
Batch to_batch(TaskBuilder& builder, const Cache& cache, const py::object& source,
               std::shared_ptr<SequenceSlots>* slots = nullptr) {
  static const Field sequences("sequences"), lengths("lengths"), table("table"), length_name("length_name"),
      trusted("trusted"), max_length("max_length");
  Batch batch;
  if (const py::object given = sequences.read(source); py::isinstance<SequenceSlots>(given)) {
    if (!slots) throw py::type_error("only the batch of a step takes SequenceSlots; pass a list of sequences");
    *slots = given.cast<std::shared_ptr<SequenceSlots>>();
    batch.sequences.resize((*slots)->count());
  } else {
    batch.sequences = sequences.read<SequenceSlots::Sequences>(source);
    check_no_none(batch.sequences);
    check_store(batch.sequences, cache.store());
  }
  if (const py::object given = lengths.read(source); py::isinstance<py::int_>(given)) {
    batch.length = given.cast<int>();
  } else {
    batch.lengths = builder.view(given, Kind::kInt32, {batch.size()});
  }
  batch.table = builder.view(table.read(source), Kind::kInt32, {batch.size(), kAny});
  batch.length_name = length_name.read<std::string>(source);
  batch.trusted = trusted.read<bool>(source);
  batch.max_length = max_length.read<int>(source);
  return batch;
}

int checked_layer(const Layout& layout, int layer) {
  if (layer < 0 || layer >= layout.layers)
    fail<ValueError>("layer_idx is ", layer, ", and needs 0 to ", layout.layers - 1);
  return layer;
}

// Calls body(team, cache) with the store's mutex held, on no more threads than the cache allows.
template <class Body>
void run_locked(Team& team, Cache& cache, const Body& body) {
  std::lock_guard lock(cache.store().mutex);
  if (team.size() <= cache.max_threads) return body(team, cache);
  SubTeam some(team, cache.max_threads);
  body(some, cache);
}

template <class Body>
Task locked(TaskBuilder& builder, const CachePtr& cache, Body body) {
  return builder.finish([cache, body](Team& team) { run_locked(team, *cache, body); });
}

// The doorbell, the step infos, the candidates, the new sketch, and the timeout in seconds.
using GpuArguments = std::tuple<py::object, py::object, py::object, py::object, double>;

// Adds a GPU's mailbox to a step of `size` tokens.
void add_gpu(TaskBuilder& builder, const Layout& layout, int size, const GpuArguments& gpu, DecodeArguments& step) {
  const auto& [doorbell, infos, candidates, new_sketch, seconds] = gpu;
  step.infos = reinterpret_cast<const StepInfo*>(builder.view(infos, Kind::kInt32, {size, sizeof(StepInfo) / 4}).data);
  step.candidates = builder.view(candidates, Kind::kInt32, {size, kAny, kAny});
  step.new_sketch = builder.view(new_sketch, Kind::kBytes, {size, layout.kv_heads, kAny});
  step.doorbell = reinterpret_cast<Doorbell*>(builder.view(doorbell, Kind::kBytes, {sizeof(Doorbell)}).data);
  step.timeout = std::chrono::duration_cast<Clock::duration>(std::chrono::duration<double>(seconds));
}

// A task that calls body(team, cache, batch), on the sequences that any slots then hold, and once any doorbell rings.
template <class Body>
Task step_task(TaskBuilder& builder, const CachePtr& cache, const Batch& batch,
               const std::shared_ptr<SequenceSlots>& slots, const DecodeArguments& step, Body body) {
  Task task = builder.finish([=](Team& whole) {
    std::optional<Batch> bound;  // released after the store's mutex, which the last reference to a sequence takes
    if (slots) bound.emplace(batch).sequences = slots->bound(cache->store());
    run_locked(whole, *cache, [&](Team& team, Cache& self) { body(team, self, bound ? *bound : batch); });
  });
  if (!step.doorbell) return task;
  return TaskBuilder().finish(
      [=, work = task.work](Team& team) { answer_doorbell(team, *step.doorbell, step.timeout, *work); });
}

Task decode(const CachePtr& cache, const py::object& native_batch, int layer, const py::object& q,
            const SelectionParams& params, float scale, float softcap, int index, const py::object& k,
            const py::object& v, const py::object& out, const py::object& lse, const py::object& mass,
            const std::optional<py::object>& native_origin, const std::optional<GpuArguments>& gpu) {
  TaskBuilder builder;
  const Layout& layout = cache->layout();
  std::shared_ptr<SequenceSlots> slots;
  const Batch batch = to_batch(builder, *cache, native_batch, &slots);
  const std::optional<Batch> origin =
      native_origin ? std::optional(to_batch(builder, *cache, *native_origin)) : std::nullopt;
  const View queries =
      builder.view(q, Kind::kFloat, {batch.size() == 1 ? kAny : batch.size(), layout.q_heads, layout.head_dim});
  const int size = static_cast<int>(queries.shape[0]);
  DecodeArguments step{
      .layer = checked_layer(layout, layer),
      .q = queries,
      .k = builder.view(k, Kind::kFloat, {size, layout.kv_heads, layout.head_dim}),
      .v = builder.view(v, Kind::kFloat, {size, layout.kv_heads, layout.head_dim}),
      .out = builder.view(out, Kind::kFloat, {size, layout.q_heads, layout.head_dim}),
      .lse = builder.view(lse, Kind::kFloat32, {size, layout.q_heads}),
      .mass = builder.view(mass, Kind::kFloat32, {size, layout.q_heads}),
      .params = params,
      .index = index,
      .scale = scale,
      .softcap = softcap,
  };
  if (gpu) add_gpu(builder, layout, size, *gpu, step);
  return step_task(builder, cache, batch, slots, step, [=](Team& team, Cache& self, const Batch& bound) {
    self.decode(team, bound, step, origin ? &*origin : nullptr);
  });
}

// The arguments that reading and writing share.
struct Transfer {
  Transfer(TaskBuilder& builder, const Cache& cache, const py::object& native_batch, int layer, const py::object& keys,
           const py::object& values)
      : batch(to_batch(builder, cache, native_batch)), layer(checked_layer(cache.layout(), layer)) {
    const Layout& layout = cache.layout();
    k = builder.view(keys, Kind::kFloat, {batch.size(), kAny, layout.kv_heads, layout.head_dim});
    v = builder.view(values, Kind::kFloat, {batch.size(), k.shape[1], layout.kv_heads, layout.head_dim});
  }

  Batch batch;
  int layer;
  View k, v;
};

Task write(const CachePtr& cache, const py::object& native_batch, int layer, const py::object& k, const py::object& v,
           std::optional<int> in_place_count) {
  TaskBuilder builder;
  return locked(builder, cache, [=, t = Transfer(builder, *cache, native_batch, layer, k, v)](Team& team, Cache& self) {
    self.write(team, t.batch, t.layer, t.k, t.v, in_place_count.value_or(t.k.shape[1]), in_place_count.has_value());
  });
}

Task read(const CachePtr& cache, const py::object& native_batch, int layer, const py::object& k, const py::object& v,
          int begin) {
  TaskBuilder builder;
  return locked(builder, cache, [=, t = Transfer(builder, *cache, native_batch, layer, k, v)](Team& team, Cache& self) {
    self.read(team, t.batch, t.layer, begin, t.k, t.v);
  });
}

Task add_importance(const CachePtr& cache, const py::object& native_batch, int layer, const py::object& scores,
                    int width) {
  TaskBuilder builder;
  const Batch batch = to_batch(builder, *cache, native_batch);
  const View view = builder.view(scores, Kind::kFloat, {batch.size(), kAny, cache->layout().q_heads});
  checked_layer(cache->layout(), layer);
  return locked(builder, cache, [=](Team& team, Cache& self) { self.add_importance(team, batch, layer, view, width); });
}

// Binds a method that takes only a batch and returns a task.
template <class Body>
auto over_batch(Body body) {
  return [body](const CachePtr& cache, const py::object& native_batch) {
    TaskBuilder builder;
    return locked(builder, cache, [body, batch = to_batch(builder, *cache, native_batch)](Team& team, Cache& self) {
      body(team, self, batch);
    });
  };
}

// Binds a method that runs at once, with the store's mutex and without the GIL.
template <class Owner, class Result, class... Args>
auto under_lock(Result (*body)(Owner&, Args...)) {
  return [body](Owner& owner, Args... args) {
    py::gil_scoped_release release;
    std::lock_guard lock(owner.store().mutex);
    return body(owner, args...);
  };
}

std::vector<std::vector<int32_t>> selected(Cache& cache) {
  std::vector<std::vector<int32_t>> heads;
  for (const Selection& selection : cache.selections()) {
    std::vector<int32_t>& positions =
        heads.emplace_back(selection.picked.tokens.begin(), selection.picked.tokens.end());
    for (const Scored& half : selection.sample)
      positions.insert(positions.end(), half.tokens.begin(), half.tokens.end());
    for (const Run& run : selection.runs) {
      for (int position = run.begin; position < run.end; ++position) positions.push_back(position);
    }
    std::ranges::sort(positions);
  }
  return heads;
}

void preselect(Sequence& sequence, int layer, std::vector<int32_t> blocks, int end) {
  std::ranges::sort(blocks);
  if (!blocks.empty() && (blocks.front() < 0 || blocks.back() >= end))
    fail<ValueError>("a preselected block is out of range");
  sequence.layers.at(layer).preselection = Preselection{std::move(blocks), end};
  sequence.start_prompt(layer);
}

// The first block and the count of each run of adjacent blocks among entries [first, last) of the table.
std::vector<std::pair<int, int>> block_runs(Sequence& sequence, int first, int last) {
  std::vector<std::pair<int, int>> found;
  for (int i = first; i < last; ++i) {
    const int id = sequence.table().at(i);
    if (found.empty() || found.back().first + found.back().second != id) found.emplace_back(id, 0);
    ++found.back().second;
  }
  return found;
}

void bind_sequence(py::module_& module) {
  py::class_<Sequence, std::shared_ptr<Sequence>>(module, "Sequence")
      .def("clone", under_lock(+[](Sequence& self) { return std::make_shared<Sequence>(self); }))
      .def("length", under_lock(+[](Sequence& self, int layer) { return self.layers.at(layer).length; }))
      .def("truncate", under_lock(+[](Sequence& self, int length) { self.truncate(std::max(0, length)); }))
      .def("block_runs", under_lock(&block_runs))
      .def("bytes", under_lock(+[](Sequence& self) { return self.bytes(); }))
      .def("usage", under_lock(+[](Sequence& self) {
             return std::tuple(self.usage.attended, self.usage.available, self.usage.largest, self.usage.latest);
           }))
      .def("reset_usage", under_lock(+[](Sequence& self) { self.usage = {}; }))
      .def("clear_importance", under_lock(+[](Sequence& self, int layer) {
             checked_layer(self.layout(), layer);
             for (int i = 0; i < std::ssize(self.table()); ++i) self.importance().clear(layer, self.importance_key(i));
           }))
      .def("preselect", under_lock(&preselect));

  py::class_<SequenceSlots, std::shared_ptr<SequenceSlots>>(module, "SequenceSlots")
      .def(py::init<int>(), py::arg("count"))
      .def(
          "bind",
          [](SequenceSlots& self, SequenceSlots::Sequences sequences) {
            check_no_none(sequences);
            py::gil_scoped_release release;  // releasing the old sequences may wait for the store's mutex
            self.bind(std::move(sequences));
          },
          py::arg("sequences"));
}

}  // namespace

void bind_cache(py::module_& module) {
  using namespace py::literals;
  bind_sequence(module);
  py::class_<Cache, CachePtr>(module, "Cache")
      .def(py::init([](const Layout& layout, int anchor, int anchor_num, bool shared, int layer_step, int token_step,
                       int layer_offset, int capacity) {
        const SelectorOptions options{Anchor{anchor}, anchor_num, shared, layer_step, token_step, layer_offset};
        return std::make_shared<Cache>(layout, options, capacity);
      }))
      .def("new_sequence", &Cache::new_sequence)
      .def("decode", &decode, "batch"_a, "layer"_a, "q"_a, "params"_a, "scale"_a, "softcap"_a = 0, "index"_a = -1,
           "k"_a = py::none(), "v"_a = py::none(), "out"_a = py::none(), "lse"_a = py::none(), "mass"_a = py::none(),
           "origin"_a = py::none(), "gpu"_a = py::none())
      .def("write", &write, "batch"_a, "layer"_a, "k"_a, "v"_a, "in_place_count"_a = py::none())
      .def("read", &read)
      .def("claim",
           [](const CachePtr& cache, const py::object& native_batch, int layer, int count, bool written) {
             TaskBuilder builder;
             checked_layer(cache->layout(), layer);
             return locked(builder, cache, [=, batch = to_batch(builder, *cache, native_batch)](Team&, Cache& self) {
               self.claim(batch, layer, count, written);
             });
           })
      .def("add_importance", &add_importance)
      .def("summarize", over_batch([](Team& team, Cache& self, const Batch& batch) { self.summarize(team, batch); }))
      .def("clear_importance", over_batch([](Team&, Cache& self, const Batch& batch) { self.clear_importance(batch); }))
      .def("clear_blocks", over_batch([](Team&, Cache& self, const Batch& batch) { self.clear_blocks(batch); }))
      .def("limit_threads", under_lock(+[](Cache& self, int threads) { self.max_threads = threads; }))
      .def("selected", under_lock(&selected))
      .def("bytes", under_lock(+[](Cache& self) { return self.store().bytes(); }))
      .def("free_blocks", under_lock(+[](Cache& self) { return self.store().free_blocks(); }))
      .def("keep_pages", under_lock(+[](Cache& self) { self.store().keep_pages(); }))
      .def("holds_free_pages", under_lock(+[](Cache& self) { return self.store().holds_free_pages(); }))
      .def("release_free_pages", under_lock(+[](Cache& self) { self.store().release_free_pages(); }))
      .def("address", [](Cache& self, int layer) {
        return reinterpret_cast<uintptr_t>(self.store().block(checked_layer(self.layout(), layer), 0));
      });
}

}  // namespace skv
