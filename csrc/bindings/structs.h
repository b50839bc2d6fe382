// Converts Python's named tuples to the plain structs that both modules take. Fields are read by name.
#pragma once

#include <pybind11/pybind11.h>

#include <string>

#include "base/layout.h"
#include "base/selection_params.h"

namespace skv {

namespace py = pybind11;

// Reads one attribute of Python objects. The name is interned once, since reads happen per layer and token.
class Field {
 public:
  explicit Field(const char* name) : name_(name), interned_(PyUnicode_InternFromString(name)) {
    if (!interned_) throw py::error_already_set();
  }

  // Throws TypeError if the attribute is missing, or is not a T.
  template <class T = py::object>
  T read(py::handle owner) const {
    const auto value = py::reinterpret_steal<py::object>(PyObject_GetAttr(owner.ptr(), interned_));
    if (!value) {
      if (!PyErr_ExceptionMatches(PyExc_AttributeError)) throw py::error_already_set();
      PyErr_Clear();
      throw py::type_error(std::string("expected a named tuple with the field ") + name_ + ", and got a " +
                           Py_TYPE(owner.ptr())->tp_name);
    }
    try {
      return value.cast<T>();
    } catch (const py::cast_error&) {
      throw py::type_error(std::string("the field ") + name_ + " cannot be " + std::string(py::repr(value)));
    }
  }

 private:
  const char* name_;
  PyObject* interned_;  // never released: a static Field outlives the interpreter
};

}  // namespace skv

namespace pybind11::detail {

// Reads a sparse_kv.core.store.Layout.
template <>
struct type_caster<skv::Layout> {
  PYBIND11_TYPE_CASTER(skv::Layout, const_name("Layout"));

  bool load(handle source, bool) {
    static const skv::Field layers("layers"), kv_heads("kv_heads"), q_heads("q_heads"), head_dim("head_dim"),
        block_len("block_len"), k_format("k_format"), v_format("v_format"), transform("transform");
    value = {
        .layers = layers.read<int>(source),
        .kv_heads = kv_heads.read<int>(source),
        .q_heads = q_heads.read<int>(source),
        .head_dim = head_dim.read<int>(source),
        .block_len = block_len.read<int>(source),
        .k_format = skv::Format{k_format.read<int>(source)},
        .v_format = skv::Format{v_format.read<int>(source)},
        .transform = transform.read<bool>(source),
    };
    return true;
  }
};

// Reads a sparse_kv.core.options.SelectionParams.
template <>
struct type_caster<skv::SelectionParams> {
  PYBIND11_TYPE_CASTER(skv::SelectionParams, const_name("SelectionParams"));

  bool load(handle source, bool) {
    static const skv::Field sink_blocks("sink_blocks"), local_blocks("local_blocks"), top_blocks("top_blocks"),
        budget("budget"), window("window"), sliding("sliding"), threshold_blocks("threshold_blocks"),
        sampled("sampled");
    value = {
        .sink_blocks = sink_blocks.read<int>(source),
        .local_blocks = local_blocks.read<int>(source),
        .top_blocks = top_blocks.read<int>(source),
        .budget = budget.read<int>(source),
        .window = window.read<int>(source),
        .sliding = sliding.read<int>(source),
        .threshold_blocks = threshold_blocks.read<int>(source),
        .sampled = sampled.read<bool>(source),
    };
    return true;
  }
};

}  // namespace pybind11::detail
