// The threads that move bytes.
#pragma once

#include <deque>
#include <vector>

#include "core/numa.h"
#include "core/poller.h"
#include "core/status.h"
#include "core/yield_policy.h"

namespace kvflow {

// Lets the program's own threads go first. A batch thread preempts nobody when it wakes, and from Linux 6.12
// a thread with a shorter time slice preempts it.
void use_batch_scheduling();

// Tasks and handlers are called with the lock held, and release it around their copies.
class Workers {
 public:
  Workers(Monitor& monitor, int count, const char* name = "kvflow-worker");
  ~Workers() { stop(); }

  int count() const { return static_cast<int>(threads_.size()); }
  // Watch with EPOLLONESHOT, so that one worker at a time gets a descriptor.
  Poller& poller() { return poller_; }
  void run(std::function<void()> task);
  // Runs `work` without the lock, then `done` with it and with what `work` threw. The engine does not stop
  // meanwhile. What the two capture is dropped under the lock.
  void offload(std::function<void()> work, std::function<void(const Status&)> done = nullptr);
  YieldPolicy& yield_policy() { return yield_policy_; }

  // Moves the calling worker to the NUMA node of the memory that it is about to write. Called without the
  // lock.
  void move_near(const void* address) const { numa_.move_thread_near(address, min_node_cores_); }

  // Called without the lock. Tasks that are queued still run.
  void stop();

 private:
  void work();

  Monitor& monitor_;
  Poller poller_;
  YieldPolicy yield_policy_;
  const Numa& numa_ = Numa::host();
  // Crowding the workers on to fewer cores than this would cost more than writing to another node does.
  const int min_node_cores_;
  std::deque<std::function<void()>> tasks_;
  std::vector<std::thread> threads_;
};

}  // namespace kvflow
