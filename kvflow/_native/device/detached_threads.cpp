#include "device/detached_threads.h"

#include <condition_variable>

#include "core/poller.h"

namespace kvflow {

struct DetachedThreads::Shared {
  struct Task {
    std::function<void()> work;
    std::function<void(const Status&)> done;
  };

  std::string name;

  // Taken before the engine's lock, which is there for as long as this holds it.
  std::mutex engine_mutex;
  Monitor* monitor;

  // Taken after the engine's lock.
  std::mutex mutex;
  std::condition_variable changed;
  std::deque<Task> tasks;
  size_t spare = 0;  // Threads that are free, less the tasks that wait for one.
  bool stopped = false;
};

DetachedThreads::DetachedThreads(Monitor& monitor, std::string name) : shared_(std::make_shared<Shared>()) {
  shared_->name = std::move(name);
  shared_->monitor = &monitor;
}

void DetachedThreads::offload(std::function<void()> work, std::function<void(const Status&)> done) {
  std::lock_guard lock(shared_->mutex);
  if (shared_->spare == 0) {
    start_thread(shared_->name.c_str(), [shared = shared_] { serve(*shared); }).detach();
    ++shared_->spare;
  }
  shared_->tasks.push_back({std::move(work), std::move(done)});
  --shared_->spare;
  shared_->changed.notify_one();
}

void DetachedThreads::stop() {
  std::deque<Shared::Task> dropped;
  std::lock_guard engine(shared_->engine_mutex);
  shared_->monitor = nullptr;
  std::lock_guard lock(shared_->mutex);
  shared_->stopped = true;
  dropped.swap(shared_->tasks);
  shared_->changed.notify_all();
}

void DetachedThreads::serve(Shared& shared) {
  while (true) {
    std::unique_lock lock(shared.mutex);
    shared.changed.wait(lock, [&] { return shared.stopped || !shared.tasks.empty(); });
    if (shared.stopped) return;
    const Shared::Task task = std::move(shared.tasks.front());
    shared.tasks.pop_front();
    lock.unlock();
    const Status status = attempt(task.work);
    lock.lock();
    ++shared.spare;  // Before `done`, so that the task which that gives starts no thread.
    lock.unlock();
    std::lock_guard engine(shared.engine_mutex);
    if (!shared.monitor) return;
    Monitor::Lock entered(*shared.monitor);
    task.done(status);
  }
}

}  // namespace kvflow
