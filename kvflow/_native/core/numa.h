// Keeps memory, and the threads that write it, on one NUMA node. Nothing here needs an engine's lock.
#pragma once

#include <sched.h>

#include <map>
#include <optional>
#include <string>

namespace kvflow {

// Both placements are hints: where the kernel refuses one, things stay as they are.
class Numa {
 public:
  // Reads the nodes from a folder that is laid out as /sys/devices/system/node is.
  explicit Numa(const std::string& folder);
  static const Numa& host();

  // The node that holds this byte, or -1 if it has no page yet or the kernel will not say.
  static int node_of(const void* address);

  // False on one node, and where seccomp forbids the calls. `place` and `move_thread_near` then do nothing.
  bool enabled() const { return enabled_; }

  // Has a mapping's future pages come from the home node while that has room, unless the calling thread has a
  // memory policy of its own.
  void place(void* address, size_t nbytes) const;

  // Moves the calling thread to the node of `address`, if it may use `min_cores` there. Its affinity is left
  // as it was, so the scheduler can still move it off a crowded node.
  void move_thread_near(const void* address, int min_cores) const;

  // The node of `main_core`, where the main thread is, if any of its cores is allowed. Else that of
  // `own_core`.
  int home_node(int main_core, int own_core, const cpu_set_t& allowed) const;
  // The allowed cores of `node`, unless they are fewer than `min_cores`.
  std::optional<cpu_set_t> cores_of(int node, const cpu_set_t& allowed, int min_cores) const;

 private:
  int node_of_core(int core) const;

  std::map<int, cpu_set_t> cores_;  // By node.
  bool enabled_;
};

// The calling thread's affinity. It is empty if the kernel will not say.
cpu_set_t allowed_cores();

}  // namespace kvflow
