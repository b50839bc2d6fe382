// The pool, and the callbacks through which CUDA streams drive it.
#include <pybind11/stl.h>

#include <cstring>
#include <mutex>

#include "base/host_call.h"
#include "base/mailbox.h"
#include "bindings/task.h"

namespace skv {
namespace {

// Tasks that one stream callback submits together. While a graph is being captured, later layers add theirs to it.
struct TaskGroup {
  std::mutex mutex;
  std::vector<std::shared_ptr<const Work>> works;

  void add(const Task& task) {
    std::lock_guard lock(mutex);
    works.push_back(task.work);
  }
};

// A HostCall that runs a std::function.
struct Callback : HostCall {
  std::function<void()> body;
};

// Wraps `body` in a HostCall and returns its address. The CUDA module then owns the HostCall.
uintptr_t host_call(std::function<void()> body) {
  collect_retired();
  const auto call = [](HostCall* self) { static_cast<Callback*>(self)->body(); };
  const auto release = [](HostCall* self) { retire(std::shared_ptr<Callback>(static_cast<Callback*>(self))); };
  HostCall* callback = new Callback{{call, release}, std::move(body)};
  return reinterpret_cast<uintptr_t>(callback);
}

// Makes a callback that submits a group's tasks, or without a group, waits for the pool.
uintptr_t pool_call(std::shared_ptr<Pool> pool, std::shared_ptr<TaskGroup> group) {
  return host_call([pool, group] {
    if (!group) return pool->drain();
    std::lock_guard lock(group->mutex);
    pool->submit(group->works);
  });
}

uintptr_t copy_call(const py::object& source, const py::object& target) {
  TaskBuilder builder;
  const View from = builder.view(source, TaskBuilder::Kind::kBytes, {TaskBuilder::kAny});
  const View to = builder.view(target, TaskBuilder::Kind::kBytes, {from.shape[0]});
  return host_call([work = builder.finish([=](Team&) { std::memcpy(to.data, from.data, from.shape[0]); }).work] {
    SerialTeam serial;
    (*work)(serial);
  });
}

template <class Wait>
void without_gil(Wait wait) {
  // Collects what was retired on the way out, also after an error.
  struct Collect {
    ~Collect() { collect_retired(); }
  } afterwards;
  py::gil_scoped_release release;
  wait();
}

}  // namespace

void bind_pool(py::module_& module) {
  py::class_<Task>(module, "Task", "Work for a CPUInfer pool.");

  py::class_<TaskGroup, std::shared_ptr<TaskGroup>>(module, "TaskGroup").def(py::init<>()).def("add", &TaskGroup::add);

  py::class_<Pool, std::shared_ptr<Pool>>(module, "Pool")
      .def(py::init<int>())
      .def_property_readonly("threads", &Pool::threads)
      .def("submit",
           [](Pool& pool, const Task& task) {
             collect_retired();
             pool.submit(task.work);
           })
      .def("sync", [](Pool& pool) { without_gil([&] { pool.sync(); }); })
      .def("check", &Pool::check)
      .def("run",
           [](Pool& pool, const Task& task, uintptr_t openmp) {
             OpenMpTeam borrowed(reinterpret_cast<OpenMpTeam::Parallel>(openmp), pool.threads());
             without_gil([&] { pool.run(*task.work, openmp ? &borrowed : nullptr); });
           })
      .def("host_call", &pool_call);

  module.def("copy_call", &copy_call);
  module.attr("BELL_BYTES") = sizeof(Doorbell);
}

}  // namespace skv
