#include "runtime/topology.h"

#include <linux/mempolicy.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <map>

namespace skv {
namespace {

// A file such as "0-3,8-11". Empty if there is none.
std::vector<int> read_list(const std::string& path) {
  std::ifstream file(path);
  std::vector<int> numbers;
  for (int first; file >> first; file.ignore()) {
    int last = first;
    if (file.peek() == '-') file.ignore() >> last;
    while (first <= last) numbers.push_back(first++);
  }
  return numbers;
}

}  // namespace

Topology Topology::of(const std::vector<int>& cpus, const std::string& root) {
  const std::string system = root + "/sys/devices/system/";
  std::map<int, int> node_of;
  for (const int node : read_list(system + "node/online")) {
    for (const int cpu : read_list(system + "node/node" + std::to_string(node) + "/cpulist")) node_of[cpu] = node;
  }
  std::map<int, std::map<int, std::vector<int>>> members;  // by node, then by a core's first CPU
  for (const int cpu : cpus) {
    const auto siblings = read_list(system + "cpu/cpu" + std::to_string(cpu) + "/topology/thread_siblings_list");
    members[node_of[cpu]][siblings.empty() ? cpu : siblings[0]].push_back(cpu);
  }
  Topology topology;
  std::multimap<int, std::vector<int>> by_turn;
  for (const auto& [node, cores] : members) {
    topology.nodes.push_back(node);
    for (int turn = 0; const auto& [first, core] : cores) by_turn.emplace(turn++, core);
  }
  for (const auto& [turn, core] : by_turn) topology.cores.push_back(core);
  return topology;
}

Topology Topology::here() {
  cpu_set_t mask;
  const bool known = sched_getaffinity(0, sizeof mask, &mask) == 0;
  std::vector<int> cpus;
  for (int cpu = 0; cpu < (known ? CPU_SETSIZE : sysconf(_SC_NPROCESSORS_ONLN)); ++cpu) {
    if (!known || CPU_ISSET(cpu, &mask)) cpus.push_back(cpu);
  }
  return of(cpus);
}

// Both placements are advice: a refusal changes no result.
void Topology::place_thread(int worker) const {
  if (nodes.size() < 2) return;
  cpu_set_t mask;
  CPU_ZERO(&mask);
  for (const int cpu : cores[worker % cores.size()]) CPU_SET(cpu, &mask);
  sched_setaffinity(0, sizeof mask, &mask);
}

void Topology::spread_pages(void* data, int64_t bytes) const {
  if (nodes.size() < 2) return;
  std::vector<uint64_t> mask(nodes.back() / 64 + 1);
  for (const int node : nodes) mask[node / 64] |= uint64_t{1} << node % 64;
  syscall(SYS_mbind, data, bytes, MPOL_INTERLEAVE, mask.data(), 64 * mask.size() + 1, 0);
}

}  // namespace skv
