#include "core/workers.h"

#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

namespace kvflow {

void use_batch_scheduling() {
  struct {
    uint32_t size, policy;
    uint64_t flags;
    int32_t nice;
    uint32_t priority;
    uint64_t slice_ns, deadline, period;
  } wanted{sizeof wanted, SCHED_BATCH, 0, getpriority(PRIO_PROCESS, 0), 0, 3'000'000, 0, 0};
  syscall(SYS_sched_setattr, 0, &wanted, 0);
}

Workers::Workers(Monitor& monitor, int count, const char* name)
    : monitor_(monitor), poller_(monitor), yield_policy_(count), min_node_cores_(std::min(count, 8)) {
  try {
    while (count-- > 0) threads_.push_back(start_thread(name, [this] { work(); }));
  } catch (...) {
    stop();
    throw;
  }
}

void Workers::run(std::function<void()> task) {
  tasks_.push_back(std::move(task));
  poller_.wake();
}

void Workers::offload(std::function<void()> work, std::function<void(const Status&)> done) {
  run([this, pending = PendingWork(monitor_), work = std::move(work), done = std::move(done)] {
    Status status;
    {
      Monitor::Unlock unlock(monitor_);
      status = attempt(work);
    }
    if (done) done(status);
  });
}

void Workers::stop() {
  {
    Monitor::Lock lock(monitor_);
    for (int i = 0; i < count(); ++i) poller_.wake();
  }
  for (auto& thread : threads_) thread.join();
  threads_.clear();
}

void Workers::work() {
  use_batch_scheduling();
  Monitor::Lock lock(monitor_);
  while (true) {
    if (!poller_.dispatch(-1, 1)) continue;
    // There is one wake-up for each task, and `stop` adds one for each worker.
    if (tasks_.empty()) return;
    const auto task = std::move(tasks_.front());
    tasks_.pop_front();
    task();
  }
}

}  // namespace kvflow
