// Waits for events on callers' streams, with no polling.
#pragma once

#include "core/operation.h"
#include "device/detached_threads.h"
#include "device/runtime.h"

namespace kvflow {

// A thread sleeps on the earliest event of each stream. Its methods are called under the lock, except `stop`.
class EventWaits {
 public:
  using Done = std::function<void(const Status&)>;
  // Drops a resource without the lock.
  using Dispose = std::function<void(std::shared_ptr<void>)>;

  EventWaits(Monitor& monitor, std::string thread_name, Dispose dispose)
      : monitor_(monitor), dispose_(std::move(dispose)), threads_(monitor, std::move(thread_name)) {}

  // Calls `done` once the event has completed, unless `operation` has its outcome by then.
  void add(std::shared_ptr<StreamEvent> event, std::shared_ptr<Operation> operation, Done done);
  void fail_all(const Status& why);
  // Returns at once, though a caller's stream may never get to its event.
  void stop();

 private:
  struct Waiter {
    std::shared_ptr<StreamEvent> event;
    std::shared_ptr<Operation> operation;
    Done done;
    bool has_thread = false;
  };
  struct Stream {
    std::multimap<uint64_t, Waiter> in_order;  // Of recording.
    int threads = 0;
  };

  void watch(uint64_t handle);

  Monitor& monitor_;
  const Dispose dispose_;
  std::map<uint64_t, Stream> streams_;
  DetachedThreads threads_;
};

}  // namespace kvflow
