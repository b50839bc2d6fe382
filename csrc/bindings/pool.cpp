// The pool, and the callbacks through which CUDA streams drive it.
#include <pybind11/stl.h>

#include <mutex>

#include "base/host_call.h"
#include "bindings/task.h"
#include "runtime/doorbell.h"

namespace skv {
namespace {

// Tasks for one callback to submit. While a graph is being captured, later layers add theirs to it.
struct Errand {
  std::mutex mutex;
  std::vector<std::shared_ptr<const Work>> works;

  void add(const Task& task) {
    std::lock_guard lock(mutex);
    works.push_back(task.work);
  }
};

struct PoolCall : HostCall {
  std::shared_ptr<Pool> pool;
  std::shared_ptr<Errand> errand;  // null to wait for the pool instead
};

uintptr_t host_call(std::shared_ptr<Pool> pool, std::shared_ptr<Errand> errand) {
  collect_retired();
  const auto call = [](HostCall* base) {
    const PoolCall& self = *static_cast<PoolCall*>(base);
    if (!self.errand) return self.pool->drain();
    std::lock_guard lock(self.errand->mutex);
    for (const auto& work : self.errand->works) self.pool->submit(work);
  };
  const auto release = [](HostCall* base) { retire(std::shared_ptr<PoolCall>(static_cast<PoolCall*>(base))); };
  HostCall* base = new PoolCall{{call, release}, std::move(pool), std::move(errand)};
  return reinterpret_cast<uintptr_t>(base);
}

template <class Wait>
void without_gil(Wait wait) {
  struct Collect {
    ~Collect() { collect_retired(); }
  } afterwards;
  py::gil_scoped_release release;
  wait();
}

Task on_ring(const Task& task, const py::object& bell, double seconds, const std::optional<Task>& afterwards) {
  TaskBuilder builder;
  Bell* flags = reinterpret_cast<Bell*>(builder.view(bell, TaskBuilder::Kind::kBytes, {sizeof(Bell)}).data);
  const auto patience = std::chrono::duration_cast<Clock::duration>(std::chrono::duration<double>(seconds));
  return builder.finish([=, work = task.work, then = afterwards ? afterwards->work : nullptr](Team& team) {
    answer(team, *flags, patience, *work);
    if (then) (*then)(team);
  });
}

}  // namespace

void bind_pool(py::module_& module) {
  py::class_<Task>(module, "Task", "Work for a CPUInfer pool.");

  py::class_<Errand, std::shared_ptr<Errand>>(module, "Errand").def(py::init<>()).def("add", &Errand::add);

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
      .def("host_call", &host_call);

  module.def("on_ring", &on_ring);
  module.attr("BELL_BYTES") = sizeof(Bell);
}

}  // namespace skv
