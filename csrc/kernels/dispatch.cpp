#include "kernels/dispatch.h"

#include <atomic>

#include "base/errors.h"
#include "kernels/kernels.h"

namespace skv {

#define SKV_DECLARE(isa)         \
  namespace isa {                \
  extern const Kernels kKernels; \
  }
SKV_DECLARE(portable)
SKV_DECLARE(avx2)
SKV_DECLARE(avx512)
SKV_DECLARE(avx512_vnni)

namespace {

std::vector<const Kernels*> supported() {
  std::vector<const Kernels*> tables{&portable::kKernels};
#ifdef __x86_64__
  __builtin_cpu_init();
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return tables;  // F16C comes with them
  tables.push_back(&avx2::kKernels);
  if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512bw") ||
      !__builtin_cpu_supports("avx512dq") || !__builtin_cpu_supports("avx512vl")) {
    return tables;
  }
  tables.push_back(&avx512::kKernels);
  if (__builtin_cpu_supports("avx512vnni")) tables.push_back(&avx512_vnni::kKernels);
#endif
  return tables;
}

std::atomic<const Kernels*> active{supported().back()};

}  // namespace

const Kernels& kernels() { return *active.load(std::memory_order_relaxed); }

std::vector<std::string> available_isas() {
  std::vector<std::string> names;
  for (const Kernels* table : supported()) names.push_back(table->name);
  return names;
}

void use_isa(const std::string& name) {
  std::string choices;
  for (const Kernels* table : supported()) {
    if (name == table->name) return active.store(table);
    choices += (choices.empty() ? "" : ", ") + std::string(table->name);
  }
  fail<ValueError>("SPARSE_KV_ISA is '", name, "', and this CPU runs only ", choices);
}

}  // namespace skv
