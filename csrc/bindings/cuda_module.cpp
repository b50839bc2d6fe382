// sparse_kv._cuda: kernels and stream hooks. Python owns all device memory, and passes addresses.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>

#include "base/sketch_layout.h"
#include "bindings/glue.h"
#include "bindings/structs.h"
#include "cuda/blocks.h"
#include "cuda/decoder.h"
#include "cuda/extender.h"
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

using MatrixTuple = std::tuple<uintptr_t, int, int, int>;

PackedMatrix to_matrix(const MatrixTuple& fields) {
  const auto [data, rows, columns, format] = fields;
  return {at(data), rows, columns, WeightFormat{format}};
}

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

// Launches a decode step, or with `extend_step`'s last three numbers, an extend step.
void step(const DecoderConfig& config, Stream stream, uintptr_t listener, const std::array<uintptr_t, 3>& buffers,
          const TensorTuple& q, const TensorTuple& k, const TensorTuple& v, const TensorTuple& out,
          const TensorTuple& sinks, const std::tuple<int, uintptr_t, int>& past, const SelectionParams& params,
          float scale, float softcap, double timeout, bool gpu_selects,
          const std::pair<uintptr_t, int64_t>& next_weights, bool paged,
          const std::optional<std::tuple<int, int, uintptr_t>>& extend) {
  if (listener) launch_host(stream, at<HostCall>(listener));
  const StepArguments arguments{at(buffers[0]),
                                at<GraphSlot>(buffers[1]),
                                at<Scratch>(buffers[2]),
                                to_tensor(q),
                                to_tensor(k),
                                to_tensor(v),
                                to_tensor(out),
                                to_tensor(sinks),
                                std::get<0>(past),
                                at(std::get<1>(past)),
                                std::get<2>(past),
                                params,
                                scale,
                                softcap,
                                timeout,
                                gpu_selects,
                                at(next_weights.first),
                                next_weights.second,
                                paged};
  if (!extend) return decode_step(stream, config, arguments);
  const auto [size, tokens, real] = *extend;
  extend_step(stream, config, size, arguments, tokens, at<int32_t>(real));
}

// Lays out the scratch memory. Returns the Scratch's bytes, then the sizes of its device memory, of its host memory,
// and of the ready flags with which the host memory starts.
std::tuple<py::bytes, int64_t, int64_t, int64_t> scratch(const Layout& layout, int batch, int rankings, int64_t tiles,
                                                         int64_t capacity, bool extend, uintptr_t device_base,
                                                         uintptr_t host_base) {
  BumpAllocator device{device_base}, host{host_base};
  const Scratch views = allocate_scratch(layout, batch, rankings, tiles, capacity, extend, device, host);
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
  module.attr("MAX_MULTIPLIED") = kMaxMultiplied;
  bind_glue<Stream>(module, &rms_norm, &rotary);

  module.def("scratch", &scratch);
  module.def("hot_row_bytes", [](const Layout& layout) { return hot_row(layout).bytes; });
  static_assert(sizeof(GraphSlot) % sizeof(int64_t) == 0);
  module.attr("SLOT_WORDS") = sizeof(GraphSlot) / sizeof(int64_t);
  module.attr("HOT_WAYS") = kHotWays;
  module.attr("HOT_HEADER") = kHotHeader;

  py::class_<DecoderConfig>(module, "Decoder")
      .def(py::init(&make_config))
      .def("workspace_bytes", &workspace_bytes)
      .def("extend_workspace_bytes", &extend_workspace_bytes)
      .def("expired", [](const DecoderConfig& config) { return config.mailbox.doorbell->expired != 0; })
      .def("step", &step);
}
