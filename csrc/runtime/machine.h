// What this process may use of the machine. `root` prefixes /proc and /sys, for tests.
#pragma once

#include <cstdint>
#include <string>

namespace skv {

// The cgroup's quota in CPUs, or INT32_MAX. It is rounded down, since one throttled thread stalls a whole step.
int64_t cpu_quota(const std::string& root = "");

// The CPUs of the affinity mask, capped by the quota.
int usable_cpus(const std::string& root = "");

// Bytes that can still be written without swapping or being killed.
int64_t available_memory(const std::string& root = "");

int64_t physical_memory();

// Throws MemoryError unless `bytes` more are available. Overcommit would kill the process instead of failing.
void require_memory(int64_t bytes);

}  // namespace skv
