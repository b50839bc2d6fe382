// Cores and NUMA nodes, and where threads and pages go among them. With one node the system places both.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace skv {

// The NUMA nodes and physical cores that a set of CPUs belongs to.
struct Topology {
  std::vector<int> nodes;
  // Each core's CPUs. The nodes take turns, so that any first few cores are spread evenly over them.
  std::vector<std::vector<int>> cores;

  // Reads the topology of these CPUs. `root` prefixes /sys, for tests.
  static Topology of(const std::vector<int>& cpus, const std::string& root = "");
  static Topology here();  // of the affinity mask

  // Keeps the calling thread, a pool's number `worker`, on one core.
  void place_thread(int worker) const;

  // Interleaves pages over the nodes. Any thread may be dealt any row, so no node suits a page better than another,
  // and this way every memory controller works.
  void spread_pages(void* data, int64_t bytes) const;
};

}  // namespace skv
