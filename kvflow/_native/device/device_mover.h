// One device in one engine: a thread that owns our streams on it, makes the copies, and polls callers'
// events.
#pragma once

#include <array>

#include "core/job_mover.h"
#include "core/operation.h"
#include "device/runtime.h"

namespace kvflow {

struct DeviceSlice {
  bool issued = false;  // A copy that is on a stream cannot be taken back alone, so it is waited for.
};

// Its methods are called under the lock, except `shut_down`. It calls the runtime only without the lock.
class DeviceMover : public JobMover<DeviceSlice> {
 public:
  // A copy that takes longer than `timeout` is aborted.
  DeviceMover(Runtime& runtime, std::unique_ptr<DeviceContext> context, Seconds timeout);

  // Runs `work` on the device's thread without the lock, and then `done` with it.
  void offload(std::function<void()> work, std::function<void(const Status&)> done = nullptr) {
    thread_.offload(std::move(work), std::move(done));
  }
  // Only offloaded work may call it.
  DeviceContext& context() const { return *context_; }
  // Drops `resource` on the device's thread without the lock, since its destructor calls the runtime.
  void dispose(std::shared_ptr<void> resource);
  // Calls `done` once the event has completed, unless `operation` has its outcome by then.
  void after(std::shared_ptr<StreamEvent> event, std::shared_ptr<Operation> operation,
             std::function<void(const Status&)> done);
  void shut_down();

  // Set for good if a copy could not be stopped.
  const Status& failure() const { return failure_; }

 private:
  // One for each `Direction`, so that they overlap, and so that an error belongs to one slice.
  struct Queue {
    std::deque<JobPointer> jobs;  // Those that are over are skipped.
    std::unique_ptr<DeviceStream> stream;
    bool aborted = false;  // The stream is replaced before the next slice.
  };
  struct Waiter {
    std::shared_ptr<StreamEvent> event;
    std::shared_ptr<Operation> operation;
    std::function<void(const Status&)> done;
  };

  void begin(const JobPointer& job) override;
  void interrupt(const JobPointer& job) override { withdraw(*job, {}); }
  void withdraw(Job& job, const Status& why);

  void schedule();
  void poll_events();
  void copy_next_slices();
  void synchronize(Queue& queue);
  void fail_device();

  const Device device_;
  const Seconds timeout_;
  std::unique_ptr<DeviceContext> context_;
  std::array<Queue, 3> queues_;
  // By the caller's stream, then in the order of recording.
  std::map<uint64_t, std::multimap<uint64_t, Waiter>> waiters_;
  Status failure_;
  bool scheduled_ = false;
  int idle_polls_ = 0;
  const std::string thread_name_;
  Workers thread_;
};

}  // namespace kvflow
