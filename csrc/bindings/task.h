// Tasks as Python holds them, and how they keep tensors alive without workers ever taking the GIL.
#pragma once

#include <pybind11/pybind11.h>

#include <initializer_list>
#include <memory>
#include <vector>

#include "base/view.h"
#include "runtime/pool.h"

namespace skv {

namespace py = pybind11;

// Takes the last reference to something that may hold Python objects or threads. Safe on any thread.
void retire(std::shared_ptr<const void> garbage);

// Destroys what was retired. Needs the GIL.
void collect_retired();

// Tensors, and where their data lay when a task was built.
using BorrowedTensors = std::vector<std::pair<py::object, uintptr_t>>;

// Work for a pool, together with the tensors that it borrows.
struct Task {
  std::shared_ptr<const Work> work;
  const BorrowedTensors* tensors = nullptr;  // `work` owns them

  // Throws if a tensor's memory has moved since, as after `resize_`.
  void check_tensors() const;

  ~Task() {
    work.reset();
    collect_retired();
  }
};

// Borrows torch tensors for one task. It reads them through Python, so that nothing links against torch.
class TaskBuilder {
 public:
  // The dtypes that a tensor may have.
  enum class Kind { kFloat, kFloat32, kInt32, kBytes };
  static constexpr int64_t kAny = -1;

  // None gives a null view.
  View view(const py::object& tensor, Kind kind, std::initializer_list<int64_t> shape);

  Task finish(Work work);

 private:
  BorrowedTensors tensors_;
};

void bind_pool(py::module_& module);
void bind_probes(py::module_& module);
void bind_cache(py::module_& module);
void bind_layers(py::module_& module);
void bind_saved(py::module_& module);

}  // namespace skv
