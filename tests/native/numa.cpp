// The choices of node and cores, on topologies that this host need not have.
#include "core/numa.h"

#include <sys/mman.h>

#include <filesystem>
#include <fstream>

#include "rig.h"

namespace kvflow::testing {
namespace {

Numa topology(const std::string& online, const std::map<int, std::string>& cpulists) {
  std::string folder = std::filesystem::temp_directory_path() / "kvflow-numa-XXXXXX";
  CHECK(mkdtemp(folder.data()));
  std::ofstream(folder + "/online") << online << '\n';
  for (const auto& [node, cpulist] : cpulists) {
    const std::string own = folder + "/node" + std::to_string(node);
    std::filesystem::create_directory(own);
    std::ofstream(own + "/cpulist") << cpulist << '\n';
  }
  const Numa numa(folder);
  std::filesystem::remove_all(folder);
  return numa;
}

cpu_set_t cores(int first, int last) {
  cpu_set_t set{};
  for (int core = first; core <= last; ++core) CPU_SET(core, &set);
  return set;
}

bool same(const std::optional<cpu_set_t>& one, const cpu_set_t& other) {
  return one && CPU_EQUAL(&*one, &other);
}

void check_choices() {
  // Node 1 is offline, and node 3 has only memory.
  const Numa numa = topology("0,2-3", {{0, "0-7,16-23"}, {2, "8-15,24"}, {3, ""}});
  const cpu_set_t all = cores(0, 24);
  CHECK(same(numa.cores_of(2, cores(0, 23), 8), cores(8, 15)));
  CHECK(same(numa.cores_of(2, cores(16, 24), 1), cores(24, 24)));
  CHECK(numa.cores_of(0, all, 16) && !numa.cores_of(0, all, 17));
  CHECK(!numa.cores_of(2, cores(0, 9), 8));
  for (const int node : {-1, 1, 3}) CHECK(!numa.cores_of(node, all, 1));

  CHECK(numa.home_node(24, 0, all) == 2);
  CHECK(numa.home_node(17, 9, all) == 0);
  CHECK(numa.home_node(24, 3, cores(0, 7)) == 0);
  CHECK(numa.home_node(-1, 9, all) == 2);
  CHECK(numa.home_node(-1, -1, all) == -1);

  CHECK(!topology("0", {{0, "0-7"}}).enabled());
  CHECK(!Numa("/nonexistent").enabled());
}

void check_a_move_keeps_the_affinity() {
  const cpu_set_t before = allowed_cores();
  const int node = std::max(Numa::node_of(&before), 0);
  for (int core = 0; core < CPU_SETSIZE; ++core) {
    if (!CPU_ISSET(core, &before)) continue;
    topology(std::to_string(node) + ",99", {{node, std::to_string(core)}}).move_thread_near(&before, 1);
    CHECK(same(allowed_cores(), before));
  }
}

void check_asking_touches_nothing() {
  void* const page = mmap(nullptr, 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  CHECK(Numa::node_of(page) < 0);
  munmap(page, 1);
}

}  // namespace

void test_numa() {
  check_choices();
  check_a_move_keeps_the_affinity();
  check_asking_touches_nothing();
}

}  // namespace kvflow::testing
