// The result of an operation that did not end on the spot. It needs no lock, and may outlive its engine.
#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <climits>

#include "core/events.h"

namespace kvflow {

class Completion {
 public:
  bool ended() const { return state_.load() == kEnded; }
  // Valid once it has ended.
  Event& result() { return result_; }

  // Says that a thread will take the result, so that the event loop need not be woken.
  void detach() { detached_ = true; }
  bool detached() const { return detached_; }

  void finish(Event result) {
    result_ = std::move(result);
    if (state_.exchange(kEnded) == kAwaited) futex(FUTEX_WAKE_PRIVATE, INT_MAX, nullptr);
  }

  // Sleeps until the end, a signal or a quarter of a second, and says whether it has ended. The limit is for
  // signals that arrive just before the sleep, or at another thread.
  bool wait() {
    constexpr timespec kMaxSleep{0, 250'000'000};
    uint32_t expected = kRunning;
    state_.compare_exchange_strong(expected, kAwaited);
    if (expected != kEnded) futex(FUTEX_WAIT_PRIVATE, kAwaited, &kMaxSleep);
    return ended();
  }

 private:
  static constexpr uint32_t kRunning = 0, kAwaited = 1, kEnded = 2;

  void futex(int operation, uint32_t value, const timespec* timeout) {
    syscall(SYS_futex, &state_, operation, value, timeout, nullptr, 0);
  }

  std::atomic<uint32_t> state_{kRunning};
  std::atomic<bool> detached_{false};
  Event result_;
};

}  // namespace kvflow
