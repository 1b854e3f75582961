#include "core/yield_policy.h"

#include <sched.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>

namespace kvflow {

void YieldPolicy::stand_back() {
  // A batch thread preempts nobody when it wakes. From Linux 6.12, one with a shorter slice preempts it.
  struct {
    uint32_t size, policy;
    uint64_t flags;
    int32_t nice;
    uint32_t priority;
    uint64_t slice_ns, deadline, period;
  } wanted{sizeof wanted, SCHED_BATCH, 0, getpriority(PRIO_PROCESS, 0), 0, 3'000'000, 0, 0};
  syscall(SYS_sched_setattr, 0, &wanted, 0);
}

void YieldPolicy::make_way() const {
  thread_local Seconds began = 0, owed = 0;
  const Seconds left = now();
  if (left - began < std::max(owed, hurried(left) ? 100e-6 : 600e-6)) return;
  sched_yield();
  began = now();
  // A thread that keeps the core for long is no sleeper to be polite to, and would starve this one.
  owed = std::min(began - left - 1e-3, 0.02);
}

}  // namespace kvflow
