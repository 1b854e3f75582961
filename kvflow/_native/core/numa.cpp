#include "core/numa.h"

#include <linux/mempolicy.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <fstream>

namespace kvflow {
namespace {

// Reads a list such as "0-23,96-119".
cpu_set_t read_list(const std::string& path) {
  cpu_set_t set{};
  std::ifstream file(path);
  for (int first, last; file >> first; file.ignore()) {
    last = first;
    if (file.peek() == '-') file.ignore() >> last;
    for (int i = first; i <= last && i < CPU_SETSIZE; ++i) CPU_SET(i, &set);
  }
  return set;
}

// Where the main thread last ran: the 39th field, counted from the end of the second, which may hold spaces.
int main_thread_core() {
  std::string line;
  std::getline(std::ifstream("/proc/self/stat"), line);
  size_t at = line.rfind(')');
  for (int field = 2; field < 39 && at != line.npos; ++field) at = line.find(' ', at + 1);
  return at == line.npos ? -1 : std::atoi(&line[at]);
}

int memory_policy() {
  int mode = -1;
  syscall(SYS_get_mempolicy, &mode, nullptr, 0L, nullptr, 0L);
  return mode < 0 ? mode : mode & ~MPOL_MODE_FLAGS;
}

}  // namespace

cpu_set_t allowed_cores() {
  cpu_set_t cores{};
  sched_getaffinity(0, sizeof cores, &cores);
  return cores;
}

Numa::Numa(const std::string& folder) {
  const cpu_set_t online = read_list(folder + "/online");
  for (int node = 0; node < CPU_SETSIZE; ++node) {
    if (CPU_ISSET(node, &online))
      cores_[node] = read_list(folder + "/node" + std::to_string(node) + "/cpulist");
  }
  enabled_ = cores_.size() > 1 && memory_policy() >= 0;
}

const Numa& Numa::host() {
  // Never destroyed: threads may outlive static destructors.
  static const Numa* const numa = new Numa("/sys/devices/system/node");
  return *numa;
}

int Numa::node_of(const void* address) {
  void* const page = reinterpret_cast<void*>(reinterpret_cast<size_t>(address) & -size_t(getpagesize()));
  // Asking about a missing page would fault it in.
  unsigned char resident = 0;
  if (mincore(page, 1, &resident) < 0 || !(resident & 1)) return -1;
  int node = -1;
  syscall(SYS_get_mempolicy, &node, nullptr, 0L, page, long{MPOL_F_NODE | MPOL_F_ADDR});
  return node;
}

void Numa::place(void* address, size_t nbytes) const {
  if (!enabled_ || memory_policy() != MPOL_DEFAULT) return;
  const int node = home_node(main_thread_core(), sched_getcpu(), allowed_cores());
  if (node < 0) return;
  cpu_set_t nodes{};  // A node mask has the same layout.
  CPU_SET(node, &nodes);
  syscall(SYS_mbind, address, nbytes, long{MPOL_PREFERRED}, &nodes, long{CPU_SETSIZE}, 0L);
}

void Numa::move_thread_near(const void* address, int min_cores) const {
  if (!enabled_) return;
  const int node = node_of(address);
  // Interleaved memory changes node from page to page, so there is nothing to follow.
  if (node < 0 || node == node_of_core(sched_getcpu()) || memory_policy() == MPOL_INTERLEAVE) return;
  const cpu_set_t allowed = allowed_cores();
  const auto near = cores_of(node, allowed, min_cores);
  if (!near || sched_setaffinity(0, sizeof *near, &*near) < 0) return;
  // If someone else has set the affinity during the move, theirs stands.
  const cpu_set_t current = allowed_cores();
  if (CPU_EQUAL(&current, &*near)) sched_setaffinity(0, sizeof allowed, &allowed);
}

int Numa::home_node(int main_core, int own_core, const cpu_set_t& allowed) const {
  const int node = node_of_core(main_core);
  return cores_of(node, allowed, 1) ? node : node_of_core(own_core);
}

std::optional<cpu_set_t> Numa::cores_of(int node, const cpu_set_t& allowed, int min_cores) const {
  cpu_set_t cores{};
  if (cores_.count(node)) CPU_AND(&cores, &cores_.at(node), &allowed);
  return CPU_COUNT(&cores) >= min_cores ? std::optional(cores) : std::nullopt;
}

int Numa::node_of_core(int core) const {
  for (const auto& [node, cores] : cores_) {
    if (CPU_ISSET(core, &cores)) return node;
  }
  return -1;
}

}  // namespace kvflow
