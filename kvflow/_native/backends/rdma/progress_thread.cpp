#include "backends/rdma/progress_thread.h"

#include <poll.h>

namespace kvflow {

ProgressThread::ProgressThread(Monitor& monitor, Nic& nic, Task port_changed)
    : monitor_(monitor),
      nic_(nic),
      port_changed_(std::move(port_changed)),
      thread_(start_thread("kvflow-rdma", [this] { run(); })) {}

ProgressThread::~ProgressThread() {
  submit([this] { stopping_ = true; });
  thread_.join();
}

void ProgressThread::submit(Task task) {
  std::unique_lock lock(mutex_);
  submitted_.push_back(std::move(task));
  if (!std::exchange(asleep_, false)) return;
  lock.unlock();
  wakeup_.signal();
}

void ProgressThread::run() {
  pollfd fds[] = {
      {wakeup_.fd(), POLLIN, 0}, {nic_.channel->fd, POLLIN, 0}, {nic_.context->async_fd, POLLIN, 0}};
  auto& [wakeup, completions, async_events] = fds;
  while (!stopping_) {
    if (::poll(fds, std::size(fds), should_sleep() ? -1 : 0) < 0) continue;
    if (wakeup.revents) wakeup_.clear();
    // A device that was removed leaves its descriptors readable for ever, so they are dropped.
    if (completions.revents && !poll_queues()) completions.fd = -1;
    if (async_events.revents && !handle_async_event()) async_events.fd = -1;
    run_submitted();
    deliver_reports();
  }
}

bool ProgressThread::should_sleep() {
  std::lock_guard lock(mutex_);
  return asleep_ = submitted_.empty();
}

bool ProgressThread::poll_queues() {
  // All events are taken before any queue is armed again, so that a busy one cannot starve the others.
  std::vector<const QueuePair*> ready;
  verbs::Cq* cq;
  for (void* context; nic_.lib.ibv_get_cq_event(nic_.channel.get(), &cq, &context) == 0;) {
    nic_.lib.ibv_ack_cq_events(cq, 1);
    ready.push_back(static_cast<QueuePair*>(context));
  }
  const bool working = errno == EAGAIN;
  for (const QueuePair* queue_pair : ready) {
    if (const auto found = queues.find(queue_pair); found != queues.end())
      std::shared_ptr(found->second)->poll();
  }
  return working;
}

bool ProgressThread::handle_async_event() {
  verbs::AsyncEvent event;
  if (nic_.lib.ibv_get_async_event(nic_.context.get(), &event)) return errno == EAGAIN;
  nic_.lib.ibv_ack_async_event(&event);
  const auto is = [&](int type) { return event.event_type == type && event.port_num == nic_.port; };
  const bool fatal = event.event_type == verbs::kDeviceFatal;
  if (fatal) nic_.dead = true;
  if (fatal || is(verbs::kPortDown)) {
    for (const auto& [queue_pair, queue] : decltype(queues)(queues)) queue->port_went_down();
  }
  const auto changes = {verbs::kPortUp, verbs::kPortDown, verbs::kLidChanged, verbs::kPkeyChanged,
                        verbs::kGidChanged};
  if (fatal || std::any_of(changes.begin(), changes.end(), is)) report(port_changed_);
  return true;
}

void ProgressThread::run_submitted() {
  std::vector<Task> tasks;
  {
    std::lock_guard lock(mutex_);
    asleep_ = false;
    tasks.swap(submitted_);
  }
  for (const Task& task : tasks) task();
}

void ProgressThread::deliver_reports() {
  if (reports_.empty()) return;
  Monitor::Lock lock(monitor_);
  for (const Task& task : reports_) task();
  reports_.clear();
}

}  // namespace kvflow
