// Binds the glue between a model's matrices, which both modules have. Python checks the tensors, and passes addresses.
#pragma once

#include <pybind11/stl.h>

#include <array>

#include "base/delta_rule.h"
#include "base/glue.h"

namespace skv {

// The functions take a `where`, which is a CUDA stream or the CPU's threads, and their arguments.
template <class Where, class Norm, class Rope, class Delta>
void bind_glue(pybind11::module_& module, Norm norm, Rope rope, Delta delta) {
  using Strided = std::pair<uintptr_t, std::array<int64_t, 3>>;
  static const auto at = [](uintptr_t address) { return reinterpret_cast<void*>(address); };
  module.def("rms_norm", [norm](Where where, uintptr_t x, uintptr_t weight, uintptr_t out, int format, int64_t rows,
                                int columns, float offset, float epsilon) {
    norm(where, NormArguments{at(x), at(weight), at(out), Format{format}, rows, columns, offset, epsilon});
  });
  module.def("rotary", [rope](Where where, const std::array<Strided, 6>& given, int format, int batch, int tokens,
                              int q_heads, int kv_heads, int head_dim, int rotary) {
    const auto tensor = [&](int i) {
      const auto& [address, strides] = given[i];
      return HeadTensor{at(address), strides[0], strides[1], strides[2]};
    };
    rope(where, RotaryArguments{{tensor(0), tensor(1)},
                                {tensor(2), tensor(3)},
                                tensor(4),
                                tensor(5),
                                Format{format},
                                batch,
                                tokens,
                                {q_heads, kv_heads},
                                head_dim,
                                rotary});
  });
  module.def("delta_rule", [delta](Where where, std::pair<int, int> formats, const std::array<int, 7>& sizes,
                                   float epsilon, const std::array<std::pair<uintptr_t, int64_t>, 6>& inputs,
                                   const std::array<uintptr_t, 8>& addresses) {
    const auto [batch, tokens, key_heads, value_heads, key_dim, value_dim, conv_width] = sizes;
    const auto rows = [&](int i) { return TokenRows{at(inputs[i].first), inputs[i].second}; };
    const auto data = [&](int i) { return at(addresses[i]); };
    // clang-format off
    delta(where, DeltaRuleArguments{Format{formats.first}, Format{formats.second},
                                    batch, tokens, key_heads, value_heads, key_dim, value_dim, conv_width, epsilon,
                                    rows(0), rows(1), rows(2), rows(3), data(0), data(1), data(2), data(3),
                                    data(4), data(5), rows(4), rows(5), data(6), data(7)});
    // clang-format on
  });
}

}  // namespace skv
