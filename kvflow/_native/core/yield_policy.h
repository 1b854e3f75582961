// When workers give up their core, so that an event loop or a reactor that has woken on it can run.
#pragma once

#include <atomic>
#include <cstdint>

#include "core/clock.h"

namespace kvflow {

// A thread that wakes on a busy core may wait for the kernel's next tick, up to 10 ms. So workers yield, if
// they are enough to fill the cores. Nothing here needs the lock.
class YieldPolicy {
 public:
  explicit YieldPolicy(int workers) : workers_(workers) {}

  // Workers yield more often for the next 20 ms, since more small transfers may follow. That costs bulk
  // transfers about a quarter of their rate, so it is not done all the time.
  void note_small_transfer() { frequent_until_.store(now() + 0.02, std::memory_order_relaxed); }

  // The most to move before the next `yield_if_due`.
  uint64_t step_nbytes() const { return frequent(now()) ? 512 << 10 : UINT64_MAX; }
  void yield_if_due() const;

 private:
  bool frequent(Seconds time) const;

  const int workers_;
  std::atomic<Seconds> frequent_until_{0};
};

}  // namespace kvflow
