// sparse_kv._cpu: everything but the GPU. Python validates users' arguments; see _cpu.pyi for the signatures.
#include <pybind11/stl.h>

#include "base/errors.h"
#include "base/mailbox.h"
#include "base/sketch_layout.h"
#include "bindings/structs.h"
#include "bindings/task.h"
#include "kernels/dispatch.h"
#include "kernels/kernels.h"
#include "runtime/machine.h"
#include "runtime/topology.h"
#include "store/rows.h"

PYBIND11_MODULE(_cpu, module) {
  using namespace skv;
  py::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      if (thrown) std::rethrow_exception(thrown);
    } catch (const ValueError& error) {
      py::set_error(PyExc_ValueError, error.what());
    } catch (const MemoryError& error) {
      py::set_error(PyExc_MemoryError, error.what());
    }
  });
  bind_pool(module);
  bind_probes(module);
  bind_cache(module);
  bind_layers(module);
  bind_saved(module);
  module.def("check_tensors", [](const Task& task) { task.check_tensors(); });

  module.def("available_isas", [] { return available_isas(); });
  module.def("use_isa", &use_isa);
  module.def("active_isa", [] { return kernels().name; });
  module.def("usable_cores", [] { return std::min<int>(usable_cpus(), Topology::here().cores.size()); });
  module.def("usable_cpus", [] { return usable_cpus(); });
  module.def("available_memory", [] { return available_memory(); });

  module.def("default_budget", &default_budget);
  module.def("smallest_budget", &smallest_budget);
  py::class_<AttendRange>(module, "AttendRange")
      .def_readonly("sink_end", &AttendRange::sink_end)
      .def_readonly("window_begin", &AttendRange::window_begin)
      .def_readonly("tokens", &AttendRange::tokens)
      .def_readonly("extra", &AttendRange::extra)
      .def_property_readonly("candidates", &candidates_for);
  module.def("attend_range", &attend_range, py::arg("params"), py::arg("block_len"), py::arg("unit"),
             py::arg("length"));
  module.def("block_bytes", [](const Layout& layout) { return layout.block_bytes(); });
  module.def("check_magnitudes", &check_magnitudes);
  module.def("sketch_bytes",
             [](const Layout& layout) { return sketch_bytes(layout.dim(), sketch_width(layout.block_len)); });
  module.attr("STEP_INFO_FIELDS") = py::tuple(py::cast(kStepInfoFields));
  module.attr("TILE") = kTile;
  module.attr("SINK_TOKENS") = kSinkTokens;
  module.attr("MAX_DIM") = kMaxDim;
}
