// How workers share a core with an event loop or a reactor that wakes on it.
#pragma once

#include <atomic>
#include <cstdint>

#include "core/clock.h"

namespace kvflow {

// A thread that wakes on a busy core may wait for the kernel's next tick, up to 10 ms, so workers yield.
// Any thread may call these without the lock.
class YieldPolicy {
 public:
  // Lets the program's own threads go before the calling one.
  static void stand_back();

  // A small transfer is under way, and more may follow. Short turns cost bulk transfers about a quarter of
  // their rate where cores are scarce, so they last only while there is someone to gain by them.
  void hurry() { hurried_until_.store(now() + 0.02, std::memory_order_relaxed); }

  // The most to move before the next `make_way`.
  uint64_t step_nbytes() const { return hurried(now()) ? 512 << 10 : UINT64_MAX; }
  void make_way() const;

 private:
  bool hurried(Seconds time) const { return time < hurried_until_.load(std::memory_order_relaxed); }

  std::atomic<Seconds> hurried_until_{0};
};

}  // namespace kvflow
