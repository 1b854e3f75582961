// The one lock over an engine's protocol state. Bulk bytes move outside it.
//
// A change to that state which cannot be left half done is `noexcept`, so running out of memory there aborts.
#pragma once

#include <algorithm>
#include <atomic>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <optional>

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
  void on_entry(Seconds when, std::function<void()> work) { on_entry_.emplace(when, std::move(work)); }

  // Whether another thread waits for the lock.
  bool wanted() const { return waiting_.load(std::memory_order_relaxed) > 0; }

  // For benchmarks: from now on, add up the time for which the lock is held. Neither needs the lock.
  void start_timing() { timing_.store(true, std::memory_order_relaxed); }
  Seconds held_seconds() const { return held_seconds_.load(std::memory_order_relaxed); }

 private:
  void enter() {
    const bool timing = timing_.load(std::memory_order_relaxed);
    const Seconds cpu_time = timing ? thread_cpu_time() : 0;
    if (!mutex_.try_lock()) contend();
    if (timing) entered_ = {now(), cpu_time};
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
    if (entered_) count_hold();
    mutex_.unlock();
  }

  // A long hold may have been preempted, so it counts for no more than the CPU time that its thread used.
  void count_hold() {
    Seconds held = now() - entered_->time;
    if (held > 20e-6) held = std::min(held, thread_cpu_time() - entered_->cpu_time);
    held_seconds_.store(held_seconds() + held, std::memory_order_relaxed);
    entered_.reset();
  }

  struct Entry {
    Seconds time, cpu_time;
  };

  std::mutex mutex_;
  std::atomic<int> waiting_{0};
  std::deque<std::function<void()>> deferred_;
  std::multimap<Seconds, std::function<void()>> on_entry_;
  std::atomic<bool> timing_{false};
  std::optional<Entry> entered_;
  std::atomic<Seconds> held_seconds_{0};
};

}  // namespace kvflow
