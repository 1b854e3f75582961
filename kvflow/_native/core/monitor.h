// The one lock over an engine's protocol state. Bulk bytes move outside it.
//
// The rule for all native code: a method of anything that belongs to an engine needs the lock, and so does
// its destructor, unless its comment or its file's says otherwise. Callbacks, tasks and handlers are called
// with the lock held. `Core`'s public methods take it themselves. Plans, cursors and `Memory` belong to no
// engine, and need none. The lock is not recursive.
//
// A change to the state which cannot be left half done is `noexcept`, so running out of memory there aborts.
#pragma once

#include <algorithm>
#include <atomic>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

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

  // Runs `work` just before the lock is next released, when the current call stack has unwound.
  void defer(std::function<void()> work) noexcept { deferred_.push_back(std::move(work)); }

  void run_deferred() noexcept {
    while (!deferred_.empty()) {
      const auto work = std::move(deferred_.front());
      deferred_.pop_front();
      work();
    }
  }

  // Runs `work` on this thread, just after it next releases the lock. For system calls that wake a thread.
  void after_unlock(std::function<void()> work) noexcept { after_unlock_.push_back(std::move(work)); }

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

  // Whether any `PendingWork` exists.
  bool work_pending() const { return pending_work_ > 0; }

  // For benchmarks: from now on, add up the time for which the lock is held. Neither needs the lock.
  void start_timing() { timing_.store(true, std::memory_order_relaxed); }
  Seconds held_seconds() const { return held_seconds_.load(std::memory_order_relaxed); }

 private:
  friend class PendingWork;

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
    // Spin first: most holds are shorter than the time it takes to sleep and wake.
    bool locked = false;
    for (int tries = 0; tries < 200 && !locked; ++tries) locked = mutex_.try_lock();
    if (!locked) mutex_.lock();
    --waiting_;
  }

  void leave() {
    run_deferred();
    if (const Seconds next = on_entry_.empty() ? kNever : on_entry_.begin()->first; next != due_) due_ = next;
    const auto afterwards = std::exchange(after_unlock_, {});
    if (entered_) count_hold();
    mutex_.unlock();
    for (const auto& work : afterwards) work();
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
  std::vector<std::function<void()>> after_unlock_;
  std::multimap<Seconds, std::function<void()>> on_entry_;
  std::atomic<Seconds> due_{kNever};  // The earliest of them. It moves on only once that work has finished.
  int pending_work_ = 0;
  std::atomic<bool> timing_{false};
  std::optional<Entry> entered_;
  std::atomic<Seconds> held_seconds_{0};
};

// An engine does not stop while one exists. Make and drop them under the lock.
class PendingWork {
 public:
  explicit PendingWork(Monitor& monitor) : monitor_(monitor) { ++monitor_.pending_work_; }
  PendingWork(const PendingWork& other) : PendingWork(other.monitor_) {}
  ~PendingWork() { --monitor_.pending_work_; }

 private:
  Monitor& monitor_;
};

}  // namespace kvflow
