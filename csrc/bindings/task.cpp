#include "bindings/task.h"

#include <string>

#include "base/errors.h"
#include "store/fork_safe_mutex.h"

namespace skv {
namespace {

// References that wait for a thread with the GIL to release them.
struct Retired {
  ForkSafeMutex mutex;
  std::vector<std::shared_ptr<const void>> garbage;
};

// Never destroyed: threads may retire things after the interpreter has gone.
Retired& retired() {
  static Retired* const instance = new Retired;
  return *instance;
}

Format format_of(const py::object& tensor, TaskBuilder::Kind kind) {
  using Kind = TaskBuilder::Kind;
  const std::string dtype = py::str(tensor.attr("dtype"));
  if (kind == Kind::kFloat && dtype == "torch.float16") return Format::FP16;
  if (kind == Kind::kFloat && dtype == "torch.bfloat16") return Format::BF16;
  if (dtype == (kind == Kind::kInt32 ? "torch.int32" : kind == Kind::kBytes ? "torch.uint8" : "torch.float32")) {
    return Format::FP32;
  }
  throw py::type_error("a tensor has the unexpected dtype " + dtype);
}

}  // namespace

void retire(std::shared_ptr<const void> garbage) {
  std::lock_guard lock(retired().mutex);
  retired().garbage.push_back(std::move(garbage));
}

void collect_retired() {
  for (;;) {  // destroying one thing can retire another
    std::vector<std::shared_ptr<const void>> garbage;
    std::lock_guard lock(retired().mutex);
    garbage.swap(retired().garbage);
    if (garbage.empty()) return;
  }
}

View TaskBuilder::view(const py::object& tensor, Kind kind, std::initializer_list<int64_t> shape) {
  if (tensor.is_none()) return {};
  const py::tuple sizes = tensor.attr("shape"), strides = tensor.attr("stride")();
  View view{reinterpret_cast<uint8_t*>(tensor.attr("data_ptr")().cast<uintptr_t>()), format_of(tensor, kind)};
  bool fits = sizes.size() == shape.size() && tensor.attr("is_cpu").cast<bool>();
  for (size_t axis = 0; fits && axis < shape.size(); ++axis) {
    view.shape[axis] = sizes[axis].cast<int64_t>();
    view.stride[axis] = strides[axis].cast<int64_t>() * (kind == Kind::kBytes ? 1 : value_bits(view.format) / 8);
    fits = shape.begin()[axis] == kAny || shape.begin()[axis] == view.shape[axis];
  }
  if (!fits)
    fail<ValueError>("a tensor of shape ", std::string(py::str(sizes)),
                     " does not fit the cache, or is not on the CPU");
  if (!view.data && view.shape[0] * view.shape[1] * view.shape[2] * view.shape[3] > 0) {
    fail<ValueError>("a tensor of shape ", std::string(py::str(sizes)), " has no memory");
  }
  tensors_.emplace_back(tensor, reinterpret_cast<uintptr_t>(view.data));
  return view;
}

Task TaskBuilder::finish(Work work) {
  using Owner = std::pair<Work, BorrowedTensors>;
  auto owner = std::make_shared<Owner>(std::move(work), std::move(tensors_));
  const Work* inner = &owner->first;
  const BorrowedTensors* tensors = &owner->second;
  auto release = [owner = std::move(owner)](const Work*) mutable { retire(std::move(owner)); };
  return {std::shared_ptr<const Work>(inner, std::move(release)), tensors};
}

void Task::check_tensors() const {
  if (!tensors) return;
  for (const auto& [tensor, address] : *tensors) {
    if (tensor.attr("data_ptr")().cast<uintptr_t>() == address) continue;
    fail<RuntimeError>("a tensor of this task has been resized or given other memory; build the task again");
  }
}

}  // namespace skv
