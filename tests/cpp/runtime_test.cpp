#include <gtest/gtest.h>
#include <unistd.h>

#include <cstring>
#include <filesystem>
#include <fstream>
#include <numeric>

#include "base/errors.h"
#include "runtime/arena.h"
#include "runtime/doorbell.h"
#include "runtime/machine.h"
#include "runtime/pool.h"
#include "runtime/topology.h"

namespace skv {
namespace {

using namespace std::chrono_literals;

std::shared_ptr<const Work> work(Work body) { return std::make_shared<Work>(std::move(body)); }

TEST(Pool, RunsTasksInOrderAndEachItemOnce) {
  for (const int threads : {1, 2, 5, 32}) {
    Pool pool(threads);
    std::vector<int> counts(97);
    for (int round = 0; round < 300; ++round) {
      pool.submit(work([&, round](Team& team) {
        team.for_each(1 + round % 97, [&](int i) { counts[i] = counts[i] * 3 % 1009 + round; });
      }));
      if (round % 50 == 0) pool.sync();
    }
    pool.sync();
    std::vector<int> wanted(97);
    for (int round = 0; round < 300; ++round) {
      for (int i = 0; i <= round % 97; ++i) wanted[i] = wanted[i] * 3 % 1009 + round;
    }
    EXPECT_EQ(counts, wanted);
  }
}

TEST(Pool, RaisesTheFirstErrorOnceAndRunsTheRest) {
  Pool pool(3);
  bool ran = false;
  pool.submit(work([](Team& team) {
    team.for_each(9, [](int i) {
      if (i == 7) fail<ValueError>("first");
    });
  }));
  pool.submit(work([](Team&) { fail<MemoryError>("second"); }));
  pool.submit(work([&](Team&) { ran = true; }));
  EXPECT_THROW(pool.sync(), ValueError);
  EXPECT_TRUE(ran);
  EXPECT_NO_THROW(pool.sync());
}

TEST(Pool, FinishesItsQueueWhenDestroyed) {
  int done = 0;
  {
    Pool pool(2);
    for (int i = 0; i < 100; ++i) pool.submit(work([&](Team&) { ++done; }));
  }
  EXPECT_EQ(done, 100);
}

TEST(Team, ASubTeamUsesNoMoreThanItsThreads) {
  std::atomic<int> running{0}, largest{0}, items{0};
  Pool(6).run([&](Team& team) {
    SubTeam(team, 2).for_each(40, [&](int) {
      largest = std::max<int>(largest, ++running);
      std::this_thread::sleep_for(200us);
      --running, ++items;
    });
  });
  EXPECT_LE(largest, 2);
  EXPECT_EQ(items, 40);
}

TEST(Doorbell, AnswersAlsoWhenTheWorkFails) {
  SerialTeam team;
  Doorbell doorbell{};
  std::thread gpu([&] { std::atomic_ref(doorbell.rung).store(1); });
  answer_doorbell(team, doorbell, 10s, [](Team&) {});
  gpu.join();
  EXPECT_EQ(std::pair(doorbell.answered, doorbell.failed), std::pair(1u, 0u));
  doorbell.rung = 2;
  EXPECT_THROW(answer_doorbell(team, doorbell, 10s, [](Team&) { fail<ValueError>("bad"); }), ValueError);
  EXPECT_EQ(std::pair(doorbell.answered, doorbell.failed), std::pair(2u, 1u));
  EXPECT_THROW(answer_doorbell(team, doorbell, 1ms, [](Team&) { ADD_FAILURE(); }), RuntimeError);
  EXPECT_EQ(doorbell.expired, 1u);
}

TEST(Arena, DiscardZeroesExactlyItsRange) {
  Arena arena(1 << 20, true);
  std::memset(arena.data(), 1, 1 << 20);
  arena.discard(100, 300);
  arena.discard(5000, 105000);
  EXPECT_EQ(std::accumulate(arena.data(), arena.data() + (1 << 20), 0), (1 << 20) - 100200);
}

// Gives a test a folder that stands in for /proc and /sys.
class Machine : public testing::Test {
 protected:
  void write(const std::string& path, const std::string& text) {
    std::filesystem::create_directories(std::filesystem::path(root + path).parent_path());
    std::ofstream(root + path) << text;
  }
  void TearDown() override { std::filesystem::remove_all(root); }

  const std::string root = testing::TempDir() + "sparse_kv_" + std::to_string(getpid());
};

TEST_F(Machine, RoundsAVersion2QuotaDown) {
  write("/sys/fs/cgroup/cpu.max", "150000 100000\n");
  EXPECT_EQ(usable_cpus(root), 1);
}

TEST_F(Machine, ReadsAVersion1Quota) {
  write("/proc/self/cgroup", "5:cpuset:/\n4:cpu,cpuacct:/job\n");
  write("/sys/fs/cgroup/cpu/job/cpu.cfs_quota_us", "765000\n");
  write("/sys/fs/cgroup/cpu/job/cpu.cfs_period_us", "100000\n");
  EXPECT_EQ(cpu_quota(root), 7);
}

TEST_F(Machine, WithoutAQuotaUsesTheAffinityAndObeysAParent) {
  write("/proc/self/cgroup", "0::/parent/child\n");
  write("/sys/fs/cgroup/parent/child/cpu.max", "max 100000\n");
  cpu_set_t mask;
  ASSERT_EQ(sched_getaffinity(0, sizeof mask, &mask), 0);
  EXPECT_EQ(usable_cpus(root), CPU_COUNT(&mask));
  write("/sys/fs/cgroup/parent/cpu.max", "50000 100000\n");
  EXPECT_EQ(usable_cpus(root), 1);
}

TEST_F(Machine, WorkersTakeDistinctCoresEvenlyFromTheNodes) {
  std::vector<int> cpus(16);  // CPUs i and i + 8 share a core, and cores 0 to 3 are on node 0
  std::iota(cpus.begin(), cpus.end(), 0);
  for (const int cpu : cpus) {
    write("/sys/devices/system/cpu/cpu" + std::to_string(cpu) + "/topology/thread_siblings_list",
          std::to_string(cpu % 8) + "," + std::to_string(cpu % 8 + 8) + "\n");
  }
  write("/sys/devices/system/node/online", "0-1\n");
  write("/sys/devices/system/node/node0/cpulist", "0-3,8-11\n");
  write("/sys/devices/system/node/node1/cpulist", "4-7,12-15\n");
  const Topology topology = Topology::of(cpus, root);
  EXPECT_EQ(topology.nodes, (std::vector{0, 1}));
  ASSERT_EQ(topology.cores.size(), 8);
  for (int i = 0; i < 8; ++i) EXPECT_EQ(topology.cores[i], (std::vector{i % 2 * 4 + i / 2, i % 2 * 4 + i / 2 + 8}));
  EXPECT_EQ(Topology::of({4, 5, 12}, root).nodes, std::vector{1});
  EXPECT_EQ(Topology::of({4, 5, 12}, root).cores, (std::vector<std::vector<int>>{{4, 12}, {5}}));
}

TEST_F(Machine, WithoutATopologyEveryCpuIsACore) { EXPECT_EQ(Topology::of({0, 3}, root).cores.size(), 2); }

TEST(Topology, PlacesAWorkerOnItsCoreWhenThereAreSeveralNodes) {
  const Topology two{{0, 1}, {{Topology::here().cores.back().back()}}};
  std::thread([&] {
    two.place_thread(5);
    EXPECT_EQ(Topology::here().cores, two.cores);
  }).join();
}

TEST_F(Machine, AvailableMemoryObeysTheCgroup) {
  write("/proc/meminfo", "MemTotal: 9000 kB\nMemAvailable: 8000 kB\n");
  EXPECT_EQ(available_memory(root), 8000 * 1024);
  write("/sys/fs/cgroup/memory.max", "5000\n");
  write("/sys/fs/cgroup/memory.stat", "file 2000\nanon 1000\n");
  EXPECT_EQ(available_memory(root), 4000);
  write("/sys/fs/cgroup/memory.stat", "file 3000\nanon 1000\nshmem_thp 7\nshmem 2500\n");
  EXPECT_EQ(available_memory(root), 1500);
  EXPECT_THROW(require_memory(int64_t{1} << 60), MemoryError);
}

}  // namespace
}  // namespace skv
