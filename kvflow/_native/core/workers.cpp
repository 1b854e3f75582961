#include "core/workers.h"

#include <sys/eventfd.h>

namespace kvflow {

Workers::Workers(Monitor& monitor, int count, const char* name)
    : monitor_(monitor), poller_(monitor), wakeup_(EFD_SEMAPHORE) {
  poller_.watch(wakeup_.fd(), EPOLLIN, [this] { take_task(); });
  try {
    while (count-- > 0) threads_.push_back(start_thread(name, [this] { work(); }));
  } catch (...) {
    stop();
    throw;
  }
}

void Workers::run(std::function<void()> task) {
  tasks_.push_back(std::move(task));
  wakeup_.signal();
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
    stopping_ = true;
    wakeup_.signal();
  }
  for (auto& thread : threads_) thread.join();
  threads_.clear();
}

void Workers::work() {
  YieldPolicy::stand_back();
  Monitor::Lock lock(monitor_);
  while (!stopping_ || !tasks_.empty()) poller_.dispatch(-1, 1);
}

void Workers::take_task() {
  // The ring that `stop` adds is never answered, so that it wakes every worker.
  if (tasks_.empty()) return;
  wakeup_.clear();
  const auto task = std::move(tasks_.front());
  tasks_.pop_front();
  task();
}

}  // namespace kvflow
