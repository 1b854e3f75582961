// The thread that drives one NIC: it polls completions, builds chains and posts them, without the engine's
// lock.
#pragma once

#include <mutex>

#include "backends/rdma/chain.h"
#include "backends/rdma/queue_pair.h"
#include "core/poller.h"

namespace kvflow {

// Work comes in through `submit`, and results go out through `report`. Each keeps its order. The thread
// sleeps on descriptors, so an idle NIC costs no CPU.
class ProgressThread {
 public:
  using Task = std::function<void()>;

  // What the thread drives. Both calls come on it, without the engine's lock.
  class Queue {
   public:
    virtual void poll() = 0;
    virtual void port_went_down() = 0;

   protected:
    ~Queue() = default;
  };

  // Only the thread writes these. Any thread may read them.
  struct Counters {
    std::atomic<uint64_t> requests{0}, doorbells{0}, completions{0};
    std::atomic<uint64_t> max_slots{0};    // In use at once, on any queue.
    std::atomic<uint64_t> cold_starts{0};  // Doorbells that found their queue empty.
  };

  // `port_changed` is called under the lock, when the port's state or addresses may have changed.
  ProgressThread(Monitor& monitor, Nic& nic, Task port_changed);
  // Call without the lock. Tasks that were submitted still run.
  ~ProgressThread();

  // Has the thread run `task` without the lock. Any thread may call this.
  void submit(Task task);

  Counters counters;

  // The rest is for the thread alone.

  // Runs and destroys `task` under the lock, which is taken once for all the reports of a round.
  void report(Task task) { reports_.push_back(std::move(task)); }

  std::unordered_map<const QueuePair*, std::shared_ptr<Queue>> queues;
  Chain chain;

 private:
  void run();
  bool should_sleep();
  bool poll_queues();
  bool handle_async_event();
  void run_submitted();
  void deliver_reports();

  Monitor& monitor_;
  Nic& nic_;
  const Task port_changed_;
  std::vector<Task> reports_;
  bool stopping_ = false;

  std::mutex mutex_;  // Guards the next two. No other lock is taken while it is held.
  std::vector<Task> submitted_;
  bool asleep_ = false;

  EventFd wakeup_;
  std::thread thread_;
};

}  // namespace kvflow
