#include "device/device_mover.h"

#include "staging/staging_pools.h"

namespace kvflow {
namespace {

Direction direction_of(const Move& move) {
  if (move.src.device().on_host()) return Direction::kToDevice;
  return move.dst.device().on_host() ? Direction::kToHost : Direction::kOnDevice;
}

}  // namespace

DeviceMover::DeviceMover(Runtime& runtime, std::unique_ptr<DeviceContext> context, Seconds timeout)
    : JobMover(runtime, {"device", runtime_of(context->device).kind(), Mode::kUnattended,
                         StagingPools::kPinnedNbytes, 8}),
      device_(context->device),
      timeout_(timeout),
      context_(std::move(context)),
      thread_name_("kvflow-" + std::string(device_.kind())),
      thread_(runtime.monitor, 1, thread_name_.c_str()) {}

void DeviceMover::dispose(std::shared_ptr<void> resource) {
  // What a task captures is destroyed under the lock, so the task empties a box.
  offload([box = std::make_shared<std::shared_ptr<void>>(std::move(resource))] { box->reset(); });
}

void DeviceMover::shut_down() {
  {
    Monitor::Lock lock(runtime_.monitor);
    offload([this] {
      for (Queue& queue : queues_) queue.stream.reset();
      context_.reset();
    });
  }
  thread_.stop();
}

void DeviceMover::begin(const JobPointer& job) {
  if (!failure_.ok()) return withdraw(*job, failure_);
  queues_[static_cast<int>(direction_of(*job->slice.move))].jobs.push_back(job);
  schedule();
}

void DeviceMover::withdraw(Job& job, const Status& why) {
  if (!job.issued) landed(remove(job), why);
}

void DeviceMover::after(std::shared_ptr<StreamEvent> event, std::shared_ptr<Operation> operation,
                        std::function<void(const Status&)> done) {
  if (!failure_.ok()) return done(failure_);
  waiters_[event->stream].emplace(event->number, Waiter{event, std::move(operation), std::move(done)});
  idle_polls_ = 0;
  schedule();
}

void DeviceMover::schedule() {
  if (std::exchange(scheduled_, true)) return;
  thread_.run([this, pending = PendingWork(runtime_.monitor)] {
    const auto busy = [this] {
      return std::any_of(queues_.begin(), queues_.end(), [](auto& queue) { return !queue.jobs.empty(); });
    };
    // An event has no descriptor to wait on, so events are polled: often at first, then less.
    if (!busy()) {
      const int pause_us = 10 * std::exchange(idle_polls_, std::min(idle_polls_ + 1, 50));
      Monitor::Unlock unlock(runtime_.monitor);
      std::this_thread::sleep_for(std::chrono::microseconds(pause_us));
    }
    poll_events();
    copy_next_slices();
    scheduled_ = false;
    if (busy() || !waiters_.empty()) schedule();
  });
}

void DeviceMover::poll_events() {
  for (auto stream = waiters_.begin(); stream != waiters_.end();) {
    auto& in_order = stream->second;
    while (!in_order.empty()) {
      const auto first = in_order.begin();
      Waiter& waiter = first->second;
      bool complete = true;
      Status status;
      if (!waiter.operation->concluded()) {
        Monitor::Unlock unlock(runtime_.monitor);
        status = attempt([&] { complete = context_->is_complete(waiter.event->handle.get()); });
      }
      if (!complete) break;
      if (!waiter.operation->concluded()) waiter.done(status);
      dispose(std::move(waiter.event));
      in_order.erase(first);
    }
    stream = in_order.empty() ? waiters_.erase(stream) : std::next(stream);
  }
}

void DeviceMover::copy_next_slices() {
  struct Issued {
    Queue& queue;
    JobPointer job;
    Status status;
  };
  std::vector<Issued> batch;
  for (Queue& queue : queues_) {
    while (!queue.jobs.empty() && queue.jobs.front()->over()) queue.jobs.pop_front();
    if (queue.jobs.empty()) continue;
    queue.jobs.front()->issued = true;
    batch.push_back({queue, queue.jobs.front(), {}});
    queue.jobs.pop_front();
  }
  for (Issued& issued : batch) {
    Monitor::Unlock unlock(runtime_.monitor);
    auto& stream = issued.queue.stream;
    issued.status = attempt([&] {
      if (!stream) stream = context_->create_stream(direction_of(*issued.job->slice.move));
      stream->copy(issued.job->slice, [&] { synchronize(issued.queue); });
    });
  }
  for (Issued& issued : batch) {
    if (auto& stream = issued.queue.stream) {
      Monitor::Unlock unlock(runtime_.monitor);
      // A stream goes on after a failed copy, so only this says whether they all worked.
      const Status status = issued.queue.aborted ? Status() : attempt([&] { synchronize(issued.queue); });
      if (std::exchange(issued.queue.aborted, false)) stream.reset();
      if (issued.status.ok()) issued.status = status;
    }
    if (!issued.status.ok()) issued.status.text = "on " + device_.name() + ", " + issued.status.text;
    landed(remove(*issued.job), issued.status);
  }
}

void DeviceMover::synchronize(Queue& queue) {
  DeviceStream& stream = *queue.stream;
  const Status status = stream.wait(timeout_);
  if (status.ok()) return;
  const auto busy = [&] { return stream.wait(timeout_).code == Code::kDeadline; };
  // An error may come back before the stream is idle, so it is stopped, and destroying it waits for that.
  queue.aborted = true;
  if (!stream.abort() || busy()) {
    fail_device();
    while (busy()) continue;
  }
  throw Failure(Code::kDevice, status.text);
}

void DeviceMover::fail_device() {
  Monitor::Lock lock(runtime_.monitor);
  failure_ = {
      Code::kDevice,
      device_.name() + " will not stop a copy; its call waits for that, and new calls on the device fail"};
  runtime_.events.post(Event::Kind::kFailed, 0, 0, {}, failure_);
  for_each_job([this](const JobPointer& job) { withdraw(*job, failure_); });
  for (const auto& [stream, in_order] : waiters_) {
    for (const auto& [number, waiter] : in_order) {
      if (!waiter.operation->concluded()) waiter.done(failure_);
    }
  }
}

}  // namespace kvflow
