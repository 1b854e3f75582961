// One device in one engine: a few threads that copy, each on a stream, one that makes the vendor's other
// calls, and those that wait for callers' events.
#pragma once

#include <unordered_set>

#include "core/job_mover.h"
#include "device/event_waits.h"

namespace kvflow {

struct DeviceSlice {
  bool issued = false;        // A copy that is on a stream cannot be taken back alone, so it is waited for.
  std::atomic<int> ticks{0};  // Of the watchdog, since its thread last came back from the runtime.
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
  // Only offloaded work may call its methods.
  DeviceContext& context() const { return *context_; }
  // Drops `resource` on the device's thread without the lock, since its destructor calls the runtime.
  void dispose(std::shared_ptr<void> resource);
  // Calls `done` once the event has completed, unless `operation` has its outcome by then.
  void after(std::shared_ptr<StreamEvent> event, std::shared_ptr<Operation> operation, EventWaits::Done done);
  void shut_down();

  // Set from when a copy could not be stopped until none is left on the device.
  const Status& failure() const { return failure_; }

 private:
  void begin(const JobPointer& job) override;
  void interrupt(const JobPointer& job) override { withdraw(*job, {}); }
  void withdraw(Job& job, const Status& why);

  void carry(const JobPointer& job);
  void copy(Job& job, std::unique_ptr<DeviceStream>& stream);
  void synchronize(Job& job, DeviceStream& stream, bool& aborted);
  void watch();
  void fail_device();

  const Device device_;
  const Seconds timeout_;
  std::unique_ptr<DeviceContext> context_;
  // A stream carries one slice at a time, so that an error belongs to that slice.
  std::vector<std::unique_ptr<DeviceStream>> idle_streams_;
  std::unordered_set<Job*> issued_;
  Timer watchdog_;
  Status failure_;
  const std::string thread_name_;
  Workers thread_, copiers_;
  EventWaits waits_;
};

}  // namespace kvflow
