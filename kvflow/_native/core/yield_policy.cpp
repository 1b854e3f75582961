#include "core/yield_policy.h"

#include <algorithm>

#include "core/numa.h"

namespace kvflow {
namespace {

// Of the calling worker.
thread_local bool cores_are_scarce = true;
thread_local Seconds resumed_at = 0, min_run = 0;

}  // namespace

bool YieldPolicy::frequent(Seconds time) const {
  return cores_are_scarce && time < frequent_until_.load(std::memory_order_relaxed);
}

void YieldPolicy::yield_if_due() const {
  const Seconds time = now();
  if (time - resumed_at < std::max(min_run, frequent(time) ? 100e-6 : 600e-6)) return;
  // Asked each time, since servers often narrow their threads' affinity after they have started.
  const cpu_set_t cores = allowed_cores();
  cores_are_scarce = workers_ >= CPU_COUNT(&cores);
  if (cores_are_scarce) sched_yield();
  resumed_at = now();
  // If the other thread kept the core for long, keep it for as long, or that thread would starve this one.
  min_run = std::min(resumed_at - time - 1e-3, 0.02);
}

}  // namespace kvflow
