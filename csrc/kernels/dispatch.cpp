#include "kernels/dispatch.h"

#include <sys/syscall.h>
#include <unistd.h>
#ifdef __x86_64__
#include <cpuid.h>
#endif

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
SKV_DECLARE(neon)

namespace amx {
void score_bf16(const RowList& rows, const Queries& queries, float* out, int64_t stride);
void attend_bf16(const RowList& rows, const Queries& queries, const SoftmaxState& state);
}  // namespace amx

namespace {

#ifdef __x86_64__
bool has_amx() {
  unsigned a, b, c, d;
  const bool tiles = __get_cpuid_count(7, 0, &a, &b, &c, &d) && d >> 22 & 1 && d >> 24 & 1;
  return tiles && __builtin_cpu_supports("avx512bf16");
}

// A tile costs as much for one head as for eight, and the vector unit takes four at a time.
bool suits_amx(const RowList& rows, const Queries& queries) {
  return rows.k_format == Format::BF16 && rows.dim % 32 == 0 && rows.dim <= kMaxDim && queries.heads > 4;
}

const Kernels* amx_kernels() {
  static const Kernels table = [] {
    Kernels mixed = avx512_vnni::kKernels;
    mixed.name = "amx";
    mixed.score = [](const RowList& rows, const Queries& queries, float* out, int64_t stride) {
      (suits_amx(rows, queries) ? amx::score_bf16 : avx512_vnni::kKernels.score)(rows, queries, out, stride);
    };
    mixed.attend = [](const RowList& rows, const Queries& queries, const SoftmaxState& state) {
      const bool suits = suits_amx(rows, queries) && rows.v_format == Format::BF16;
      (suits ? amx::attend_bf16 : avx512_vnni::kKernels.attend)(rows, queries, state);
    };
    return mixed;
  }();
  return &table;
}
#endif

std::vector<const Kernels*> supported([[maybe_unused]] bool (*ask_for_amx)() = request_amx) {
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
  if (!__builtin_cpu_supports("avx512vnni")) return tables;
  tables.push_back(&avx512_vnni::kKernels);
  if (has_amx() && ask_for_amx()) tables.push_back(amx_kernels());
#elif defined(__aarch64__)
  tables.push_back(&neon::kKernels);
#endif
  return tables;
}

std::atomic<const Kernels*> active{supported().back()};

}  // namespace

const Kernels& kernels() { return *active.load(std::memory_order_relaxed); }

bool request_amx() {
#ifdef __x86_64__
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

std::vector<std::string> available_isas(bool (*ask_for_amx)()) {
  std::vector<std::string> names;
  for (const Kernels* table : supported(ask_for_amx)) names.push_back(table->name);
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
