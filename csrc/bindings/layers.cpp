// A model's own layers. A token has hundreds of these calls, so they take addresses, and run at once on torch's
// threads.
#include "model/layers.h"

#include "bindings/glue.h"
#include "bindings/task.h"
#include "model/estimate.h"
#include "model/prefill.h"

namespace skv {
namespace {

// The address of torch's GOMP_parallel, or 0, and its number of threads.
using Threads = std::pair<uintptr_t, int>;
using RowsTuple = std::tuple<uintptr_t, int64_t, int64_t, int, int>;
using MatrixTuple = std::tuple<uintptr_t, int, int, int, uintptr_t>;

Matrix to_matrix(const MatrixTuple& fields) {
  const auto [address, rows, columns, format, grid] = fields;
  return {reinterpret_cast<uint8_t*>(address), rows, columns, WeightFormat{format},
          reinterpret_cast<const uint32_t*>(grid)};
}

float* floats(uintptr_t address) { return reinterpret_cast<float*>(address); }

FloatRows to_rows(const RowsTuple& fields) {
  const auto [address, token_stride, head_stride, tokens, heads] = fields;
  return {floats(address), token_stride, head_stride, tokens, heads};
}

template <class Body, class... Args>
void on_threads(Threads threads, Body body, const Args&... args) {
  OpenMpTeam team(reinterpret_cast<OpenMpTeam::Parallel>(threads.first), threads.first ? threads.second : 1);
  py::gil_scoped_release release;
  body(team, args...);
}

}  // namespace

void bind_layers(py::module_& module) {
  py::class_<WeightTraits>(module, "WeightTraits")
      .def_property_readonly("place", [](const WeightTraits& own) { return &own - WeightFormats::kTraits.data(); })
      .def_readonly("block", &WeightTraits::block)
      .def_readonly("bytes", &WeightTraits::bytes)
      .def_readonly("group", &WeightTraits::group)
      .def_readonly("ggml", &WeightTraits::ggml)
      .def_readonly("code_bytes", &WeightTraits::code_bytes)
      .def_readonly("scale_bytes", &WeightTraits::scale_bytes);
  py::dict formats;
  for (const auto& each : WeightFormats::kTraits)
    formats[each.name] = py::cast(&each, py::return_value_policy::reference);
  module.attr("WEIGHT_FORMATS") = formats;
  module.def("multiply", [](Threads threads, const MatrixTuple& matrix, uintptr_t x, int tokens, uintptr_t out) {
    on_threads(threads, multiply, to_matrix(matrix), floats(x), tokens, floats(out));
  });
  module.def("pack", [](Threads threads, uintptr_t values, int encoder, const MatrixTuple& matrix) {
    on_threads(threads, pack, floats(values), Format{encoder}, to_matrix(matrix));
  });
  module.def("unpack", [](Threads threads, const MatrixTuple& matrix, uintptr_t values, int format) {
    if (Format{format} != Format::FP32) throw py::type_error("the CPU unpacks only to float32");
    on_threads(threads, unpack, to_matrix(matrix), floats(values));
  });
  module.def("attend_prefill", [](Threads threads, const RowsTuple& q, const RowsTuple& k, const RowsTuple& v, int dim,
                                  int offset, int sliding, float scale, float softcap, uintptr_t out, uintptr_t lse,
                                  uintptr_t chances, uintptr_t gains, uintptr_t counts, int tile_tokens) {
    on_threads(threads, attend_prefill,
               PrefillArguments{to_rows(q),
                                to_rows(k),
                                to_rows(v),
                                dim,
                                offset,
                                sliding,
                                scale,
                                softcap,
                                floats(out),
                                floats(lse),
                                {reinterpret_cast<const int16_t*>(chances), floats(gains),
                                 reinterpret_cast<int32_t*>(counts), tile_tokens}});
  });
  module.def("estimate_chances",
             [](Threads threads, uintptr_t queries, uintptr_t offsets, int heads, int tiles, int terms, int dim,
                const RowsTuple& k, float heaviest, uintptr_t chances, uintptr_t misses) {
               on_threads(threads, estimate_chances,
                          EstimateArguments{floats(queries), floats(offsets), heads, tiles, terms, dim, to_rows(k),
                                            heaviest, reinterpret_cast<int16_t*>(chances), floats(misses)});
             });
  module.attr("CERTAIN") = kCertain;
  module.attr("MISS_KEYS") = kMissKeys;
  module.attr("PANEL_ROWS") = kPanelRows;
  module.attr("MAX_DELTA_DIM") = kMaxDeltaDim;
  module.attr("MAX_CONV_WIDTH") = kMaxConvWidth;
  bind_glue<Threads>(
      module, [](Threads threads, const NormArguments& norm) { on_threads(threads, rms_norm, norm); },
      [](Threads threads, const RotaryArguments& rope) { on_threads(threads, rotary, rope); },
      [](Threads threads, const DeltaRuleArguments& arguments) { on_threads(threads, delta_rule, arguments); });
}

}  // namespace skv
