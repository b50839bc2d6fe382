// Asking for memory ahead of its use. Like base/format.h's, these functions have internal linkage.
#pragma once

#include <cstdint>

namespace skv {

constexpr int kLine = 64;

// The nearest cache that is to hold the lines.
enum class Level { kSecond = 2, kFirst = 3 };

template <Level L = Level::kSecond>
__attribute__((always_inline)) static inline void prefetch(const void* address) {
  __builtin_prefetch(address, 0, static_cast<int>(L));
}

template <Level L = Level::kSecond>
__attribute__((always_inline)) static inline void prefetch(const void* begin, int64_t bytes) {
  const char *line = static_cast<const char*>(begin), *last = line + bytes - 1;
  do prefetch<L>(line);
  while ((line += kLine) < last);
  prefetch<L>(last);
}

__attribute__((always_inline)) static inline void prefetch_to_write(const void* begin, int64_t bytes) {
  for (int64_t at = 0; at < bytes; at += kLine) {
#ifdef __x86_64__  // the builtin needs a flag for this, though every x86-64 CPU runs it or passes over it
    asm volatile("prefetchw (%0)" ::"r"(static_cast<const char*>(begin) + at));
#else
    __builtin_prefetch(static_cast<const char*>(begin) + at, 1);
#endif
  }
}

}  // namespace skv
