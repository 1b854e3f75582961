#include "core/workers.h"

#include <sched.h>
#include <sys/eventfd.h>

#include "core/clock.h"

namespace kvflow {

Workers::Workers(Monitor& monitor, int count, const char* name)
    : monitor_(monitor), poller_(monitor), bell_(EFD_SEMAPHORE) {
  poller_.watch(bell_.fd(), EPOLLIN, [this] { take_task(); });
  try {
    while (count-- > 0) threads_.push_back(start_thread(name, [this] { work(); }));
  } catch (...) {
    stop();
    throw;
  }
}

void Workers::run(std::function<void()> task) {
  tasks_.push_back(std::move(task));
  bell_.ring();
}

void Workers::stop() {
  {
    Monitor::Lock lock(monitor_);
    stopping_ = true;
    bell_.ring();
  }
  for (auto& thread : threads_) thread.join();
  threads_.clear();
}

void Workers::make_way() {
  // An event loop that wakes on a busy core would otherwise wait for the kernel's next tick, up to 10 ms.
  constexpr Seconds kLongestTurn = 600e-6;
  thread_local Seconds last = 0;
  if (now() - last < kLongestTurn) return;
  sched_yield();
  last = now();
}

void Workers::work() {
  // A batch thread does not preempt the event loop when it wakes.
  const sched_param no_priority{};
  sched_setscheduler(0, SCHED_BATCH, &no_priority);
  Monitor::Lock lock(monitor_);
  while (!stopping_ || !tasks_.empty()) poller_.dispatch(-1, 1);
}

void Workers::take_task() {
  // The ring that `stop` adds is never answered, so that it wakes every worker.
  if (tasks_.empty()) return;
  bell_.answer();
  const auto task = std::move(tasks_.front());
  tasks_.pop_front();
  task();
}

}  // namespace kvflow
