// sparse_kv._cuda: kernels and stream hooks. Python owns all device memory, and passes addresses.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>
#include <bit>

#include "base/sketch_layout.h"
#include "bindings/glue.h"
#include "bindings/structs.h"
#include "cuda/blocks.h"
#include "cuda/decoder.h"
#include "cuda/elementwise.h"
#include "cuda/hooks.h"
#include "cuda/layers.h"
#include "cuda/machine.h"

namespace skv::cuda {
namespace {

using TensorTuple = std::tuple<uintptr_t, int, int64_t, int64_t, int64_t>;

template <class T = uint8_t>
T* at(uintptr_t address) {
  return reinterpret_cast<T*>(address);
}

Tensor to_tensor(const TensorTuple& fields) {
  const auto [data, format, rows, heads, channels] = fields;
  return {at(data), Format{format}, rows, heads, channels};
}

using MatrixTuple = std::tuple<uintptr_t, int, int, int, uintptr_t>;

PackedMatrix to_matrix(const MatrixTuple& fields) {
  const auto [data, rows, columns, format, grid] = fields;
  return {at(data), rows, columns, WeightFormat{format}, at<uint32_t>(grid)};
}

}  // namespace
}  // namespace skv::cuda

namespace pybind11::detail {

// Reads a sparse_kv.gpu.state.Slot.
template <>
struct type_caster<skv::cuda::GraphSlot> {
  PYBIND11_TYPE_CASTER(skv::cuda::GraphSlot, const_name("Slot"));

  bool load(handle source, bool) {
    using namespace skv::cuda;
    static const skv::Field progress("progress"), rows("rows"), sketch("sketch"), tiles("tiles"), hot("hot"),
        hot_sets("hot_sets"), blocks("blocks");
    const auto [table, keys, values] = blocks.read<std::array<uintptr_t, 3>>(source);
    value = {
        .progress = at<Progress>(progress.read<uintptr_t>(source)),
        .rows = at(rows.read<uintptr_t>(source)),
        .sketch = at(sketch.read<uintptr_t>(source)),
        .tiles = tiles.read<int64_t>(source),
        .hot = at<int32_t>(hot.read<uintptr_t>(source)),
        .hot_sets = hot_sets.read<int64_t>(source),
        .block_table = at<int32_t>(table),
        .blocks = {at(keys), at(values)},
    };
    return true;
  }
};

// Reads a sparse_kv.gpu.decoder.StepArguments.
template <>
struct type_caster<skv::cuda::StepArguments> {
  PYBIND11_TYPE_CASTER(skv::cuda::StepArguments, const_name("StepArguments"));

  bool load(handle source, bool) {
    using namespace skv::cuda;
    using Span = std::pair<uintptr_t, int64_t>;  // an address and a size
    static const skv::Field workspace("workspace"), slots("slots"), scratch("scratch"), q("q"), k("k"), v("v"),
        out("out"), sinks("sinks"), past("past"), selection("selection"), params("params"), scale("scale"),
        softcap("softcap"), timeout("timeout"), gpu_selects("gpu_selects"), next_weights("next_weights"),
        paged("paged"), tokens("tokens");
    const object attention = params.read(source);
    const bool past_is_known = !isinstance<tuple>(past.read(source));
    const Span past_tensor = past_is_known ? Span{} : past.read<Span>(source);
    const Span weights = next_weights.read<Span>(source);
    value = {
        .workspace = at(workspace.read<uintptr_t>(source)),
        .slots = at<GraphSlot>(slots.read<uintptr_t>(source)),
        .scratch = at<Scratch>(scratch.read<uintptr_t>(source)),
        .q = to_tensor(q.read<TensorTuple>(source)),
        .k = to_tensor(k.read<TensorTuple>(source)),
        .v = to_tensor(v.read<TensorTuple>(source)),
        .out = to_tensor(out.read<TensorTuple>(source)),
        .sinks = to_tensor(sinks.read<TensorTuple>(source)),
        .past = past_is_known ? past.read<int>(source) : 0,
        .past_tensor = at(past_tensor.first),
        .past_bytes = static_cast<int>(past_tensor.second),
        .params = selection.read<skv::SelectionParams>(source),
        .scale = scale.read<float>(attention),
        .softcap = softcap.read<float>(attention),
        .timeout = timeout.read<double>(source),
        .gpu_selects = gpu_selects.read<bool>(source),
        .next_weights = at(weights.first),
        .next_bytes = weights.second,
        .paged = paged.read<bool>(source),
        .tokens = tokens.read<int>(source),
    };
    return true;
  }
};

}  // namespace pybind11::detail

namespace skv::cuda {
namespace {

// A store's pinned pages, with a reference that keeps the store alive until they are unpinned.
struct PinnedStore {
  py::object store;
  PinnedMemory memory;
};

DecoderConfig make_config(const Layout& layout, int unit, int batch, int rankings, int recent, int max_candidates,
                          const std::array<uintptr_t, 7>& box) {
  const Mailbox mailbox{at<Doorbell>(box[0]), at<StepInfo>(box[1]), at<float>(box[2]), at<float>(box[3]),
                        at<float>(box[4]),    at<int32_t>(box[5]),  at(box[6])};
  return {layout, unit, batch, rankings, recent, max_candidates, mailbox};
}

// Queues the CPU's listener, if there is one, and then a step's kernels.
void launch_step(const DecoderConfig& config, Stream stream, uintptr_t listener, const StepArguments& step) {
  if (listener) launch_host(stream, at<HostCall>(listener));
  decode_step(stream, config, step);
}

// Lays out the scratch memory. Returns the Scratch's bytes, then the sizes of its device memory, of its host memory,
// and of the ready flags with which the host memory starts.
std::tuple<py::bytes, int64_t, int64_t, int64_t> scratch(const Layout& layout, int batch, int rankings, int64_t tiles,
                                                         int64_t capacity, uintptr_t device_base, uintptr_t host_base) {
  BumpAllocator device{device_base}, host{host_base};
  const Scratch views = allocate_scratch(layout, batch, rankings, tiles, capacity, device, host);
  return {py::bytes(reinterpret_cast<const char*>(&views), sizeof views), device.bytes, host.bytes,
          reinterpret_cast<uintptr_t>(views.staging.missed) - host_base};
}

}  // namespace
}  // namespace skv::cuda

PYBIND11_MODULE(_cuda, module) {
  using namespace skv;
  using namespace skv::cuda;
  module.def("launch_host", [](Stream stream, uintptr_t call) { launch_host(stream, at<HostCall>(call)); });
  module.def("capture_id", &capture_id);
  module.def("runtime_version", &runtime_version);
  module.def("kernel_problem", &kernel_problem);
  module.def("has_watchdog", &has_watchdog);

  py::class_<PinnedStore>(module, "PinnedMemory")
      .def(py::init([](py::object store, int64_t limit) {
        auto pinned = std::make_unique<PinnedStore>();
        pinned->store = std::move(store);
        pinned->memory.limit = limit;
        return pinned;
      }))
      .def("pin", [](PinnedStore& self, uintptr_t address, int64_t bytes) { return self.memory.pin(address, bytes); })
      .def("release", [](PinnedStore& self) { self.memory.release(); })
      .def("give_up", [](PinnedStore& self) { self.memory.give_up(); })
      .def("bytes", [](const PinnedStore& self) { return self.memory.bytes(); })
      .def("copy", [](PinnedStore& self, Stream stream, uintptr_t host, uintptr_t device, int64_t bytes,
                      bool to_device) { self.memory.copy(stream, host, device, bytes, to_device); });

  module.def("encode_blocks",
             [](Stream stream, const Layout& layout, const TensorTuple& k, const TensorTuple& v, int blocks,
                uintptr_t image) { encode_blocks(stream, layout, to_tensor(k), to_tensor(v), blocks, at(image)); });
  module.def("decode_blocks", [](Stream stream, const Layout& layout, uintptr_t image, int blocks, const TensorTuple& k,
                                 const TensorTuple& v) {
    decode_blocks(stream, layout, at(image), blocks, to_tensor(k), to_tensor(v));
  });
  module.def("preload_blocks", [](Stream stream, const Layout& layout, uintptr_t image, int blocks, int first,
                                  int length, uintptr_t hot, int sets) {
    preload_blocks(stream, layout, at(image), blocks, first, length, at<int32_t>(hot), sets);
  });
  module.def("find_hot_blocks",
             [](Stream stream, const Layout& layout, uintptr_t hot, int sets, int blocks, uintptr_t flags) {
               find_hot_blocks(stream, layout, at<int32_t>(hot), sets, blocks, at(flags));
             });
  module.def("copy_hot_blocks",
             [](Stream stream, const Layout& layout, uintptr_t hot, int sets, int first, int blocks, uintptr_t image) {
               copy_hot_blocks(stream, layout, at<int32_t>(hot), sets, first, blocks, at(image));
             });
  module.def("sketch_tiles",
             [](Stream stream, const Layout& layout, const TensorTuple& k, int first, int count, uintptr_t sketch) {
               sketch_tiles(stream, layout, to_tensor(k), first, count, at(sketch));
             });

  module.def("multiply", [](Stream stream, const MatrixTuple& matrix, uintptr_t x, int tokens, uintptr_t out,
                            int format, uintptr_t experts) {
    multiply(stream, to_matrix(matrix), at(x), tokens, at(out), Format{format}, at<int64_t>(experts));
  });
  module.def("unpack", [](Stream stream, const MatrixTuple& matrix, uintptr_t values, int format) {
    unpack(stream, to_matrix(matrix), at(values), Format{format});
  });
  module.def("multiply_small", [](Stream stream, uintptr_t matrix, int rows, int columns, uintptr_t x, int tokens,
                                  uintptr_t out, int format) {
    multiply_small(stream, at(matrix), rows, columns, at(x), tokens, at(out), Format{format});
  });
  module.def("elementwise", [](Stream stream, int operation, int format, int rows, int columns, int64_t a_stride,
                               int64_t b_stride, uintptr_t a, uintptr_t b, uintptr_t out) {
    elementwise(stream,
                {Operation{operation}, Format{format}, rows, columns, at(a), at(b), a_stride, b_stride, at(out)});
  });
  module.def("merge_parts", [](Stream stream, const std::array<TensorTuple, 4>& t, int tokens, int heads, int dim) {
    merge_parts(stream, {to_tensor(t[0]), to_tensor(t[1]), to_tensor(t[2]), to_tensor(t[3]), tokens, heads, dim});
  });
  module.attr("OPERATIONS") = py::tuple(py::cast(kOperationNames));
  module.attr("MAX_MULTIPLIED") = kMaxMultiplied;
  bind_glue<Stream>(module, &rms_norm, &rotary, &delta_rule);

  module.def("scratch", &scratch);
  module.def("hot_row_bytes", [](const Layout& layout) { return hot_row(layout).bytes; });
  using SlotWords = std::array<int64_t, sizeof(GraphSlot) / sizeof(int64_t)>;
  module.def("slot_words", [](const GraphSlot& slot) { return std::bit_cast<SlotWords>(slot); });
  module.attr("SLOT_WORDS") = std::tuple_size_v<SlotWords>;
  module.attr("HOT_WAYS") = kHotWays;
  module.attr("HOT_HEADER") = kHotHeader;

  py::class_<DecoderConfig>(module, "Decoder")
      .def(py::init(&make_config))
      .def("workspace_bytes", &workspace_bytes)
      .def("expired", [](const DecoderConfig& config) { return config.mailbox.doorbell->expired != 0; })
      .def("step", &launch_step);
}
