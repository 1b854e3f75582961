// The one lock over an engine's protocol state. Bulk bytes move outside it.
//
// A change to that state which cannot be left half done is `noexcept`, so running out of memory there aborts.
#pragma once

#include <atomic>
#include <deque>
#include <functional>
#include <map>
#include <mutex>

#include "core/clock.h"

namespace kvflow {

class Monitor {
 public:
  class Lock {
   public:
    explicit Lock(Monitor& monitor) : monitor_(monitor) { monitor_.enter(); }
    ~Lock() { monitor_.leave(); }
    Lock(const Lock&) = delete;

   private:
    Monitor& monitor_;
  };

  class Unlock {
   public:
    explicit Unlock(Monitor& monitor) : monitor_(monitor) { monitor_.leave(); }
    ~Unlock() { monitor_.enter(); }
    Unlock(const Unlock&) = delete;

   private:
    Monitor& monitor_;
  };

  // Runs `work` before the lock is next released, outside whatever is calling now.
  void defer(std::function<void()> work) noexcept { deferred_.push_back(std::move(work)); }

  void run_deferred() noexcept {
    while (!deferred_.empty()) {
      const auto work = std::move(deferred_.front());
      deferred_.pop_front();
      work();
    }
  }

  // Runs `work` on the first thread that takes the lock after `when`, before that does anything else. A timer
  // would not do after a pause of the process, since the reactor may be the last thread to wake.
  void on_entry(Seconds when, std::function<void()> work) {
    on_entry_.emplace(when, std::move(work));
    if (when < due_) due_ = when;
  }

  // For a thread that works without the lock: returns once the `on_entry` work that is due has run.
  void enter_if_due() {
    if (due_ < now()) Lock lock(*this);
  }

  // Whether another thread waits for the lock.
  bool wanted() const { return waiting_.load(std::memory_order_relaxed) > 0; }

 private:
  void enter() {
    if (!mutex_.try_lock()) contend();
    if (!on_entry_.empty()) run_due();
  }

  void run_due() {
    const Seconds time = now();
    while (!on_entry_.empty() && on_entry_.begin()->first < time)
      on_entry_.extract(on_entry_.begin()).mapped()();
  }

  void contend() {
    ++waiting_;
    // Most holders leave sooner than a sleeping thread wakes.
    bool locked = false;
    for (int tries = 0; tries < 200 && !locked; ++tries) locked = mutex_.try_lock();
    if (!locked) mutex_.lock();
    --waiting_;
  }

  void leave() {
    run_deferred();
    if (const Seconds next = on_entry_.empty() ? kNever : on_entry_.begin()->first; next != due_) due_ = next;
    mutex_.unlock();
  }

  std::mutex mutex_;
  std::atomic<int> waiting_{0};
  std::deque<std::function<void()>> deferred_;
  std::multimap<Seconds, std::function<void()>> on_entry_;
  std::atomic<Seconds> due_{kNever};  // The earliest of them. It moves on only once that work has finished.
};

}  // namespace kvflow
