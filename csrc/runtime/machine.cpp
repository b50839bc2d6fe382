#include "runtime/machine.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <vector>

#include "base/errors.h"

namespace skv {
namespace {

// The folders of this process's cgroup and its ancestors, in version 2 and for a version 1 controller.
std::vector<std::string> cgroup_folders(const std::string& root, const std::string& controller) {
  const std::string mount = root + "/sys/fs/cgroup";
  std::vector<std::string> folders{mount, mount + "/" + controller};
  std::ifstream file(root + "/proc/self/cgroup");
  for (std::string line; std::getline(file, line);) {  // id:controllers:path
    const size_t first = line.find(':'), second = line.find(':', first + 1);
    if (second == std::string::npos) continue;
    const std::string names = line.substr(first + 1, second - first - 1);
    if (!names.empty() && ("," + names + ",").find("," + controller + ",") == std::string::npos) continue;
    const std::string base = names.empty() ? mount : mount + "/" + controller;
    for (std::string path = line.substr(second + 1); path.size() > 1 && path[0] == '/'; path.erase(path.rfind('/'))) {
      folders.push_back(base + path);
    }
  }
  return folders;
}

// The number that follows `key` in a file, or that starts it. -1 if there is none, as for "max".
int64_t read_number(const std::string& path, const std::string& key = "") {
  std::ifstream file(path);
  for (std::string word; !key.empty() && file >> word && word != key;) {
  }
  int64_t number;
  return file >> number ? number : -1;
}

}  // namespace

int usable_cpus(const std::string& root) {
  cpu_set_t mask;
  int64_t cpus = sched_getaffinity(0, sizeof mask, &mask) == 0 ? CPU_COUNT(&mask) : sysconf(_SC_NPROCESSORS_ONLN);
  return static_cast<int>(std::max<int64_t>(1, std::min(cpus, cpu_quota(root))));
}

int64_t cpu_quota(const std::string& root) {
  int64_t cpus = INT32_MAX;
  for (const std::string& folder : cgroup_folders(root, "cpu")) {
    int64_t quota = 0, period = 0;
    if (!(std::ifstream(folder + "/cpu.max") >> quota >> period)) {
      quota = read_number(folder + "/cpu.cfs_quota_us");
      period = read_number(folder + "/cpu.cfs_period_us");
    }
    if (quota > 0 && period > 0) cpus = std::min(cpus, quota / period);
  }
  return cpus;
}

int64_t available_memory(const std::string& root) {
  const int64_t kilobytes = read_number(root + "/proc/meminfo", "MemAvailable:");
  int64_t bytes = kilobytes < 0 ? physical_memory() : kilobytes * 1024;
  // Of a cgroup's use, only anonymous and shared memory count: the kernel drops other file pages before it kills.
  const auto limit_by = [&](const std::string& folder, const char* limit_file, const std::string& prefix,
                            const char* anonymous) {
    const int64_t limit = read_number(folder + limit_file);
    if (limit < 0) return;
    const auto used = [&](const char* kind) {
      return std::max<int64_t>(0, read_number(folder + "/memory.stat", (prefix + kind).c_str()));
    };
    bytes = std::min(bytes, limit - used(anonymous) - used("shmem"));
  };
  for (const std::string& folder : cgroup_folders(root, "memory")) {
    limit_by(folder, "/memory.max", "", "anon");
    limit_by(folder, "/memory.limit_in_bytes", "total_", "rss");
  }
  return std::max<int64_t>(0, bytes);
}

int64_t physical_memory() { return int64_t{sysconf(_SC_PHYS_PAGES)} * sysconf(_SC_PAGESIZE); }

void require_memory(int64_t bytes) {
  if (const int64_t available = available_memory(); bytes > available) {
    fail<MemoryError>("the cache needs ", bytes >> 20, " MiB more host memory, and ", available >> 20,
                      " MiB are available; use a smaller kv_type or fewer tokens");
  }
}

}  // namespace skv
