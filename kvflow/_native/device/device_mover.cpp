#include "device/device_mover.h"

#include "staging/staging_pools.h"

namespace kvflow {
namespace {

// Issuing a copy costs about as much as making it, so slices overlap best on threads of their own.
constexpr int kStreams = 4;
// The watchdog ticks this often in a copy's timeout, or in a second, and gives up after twice that long.
constexpr int kTicksPerTimeout = 4;

}  // namespace

DeviceMover::DeviceMover(Runtime& runtime, std::unique_ptr<DeviceContext> context, Seconds timeout)
    : JobMover(runtime, {"device", runtime_of(context->device).kind(), Mode::kUnattended,
                         StagingPools::kPinnedNbytes, 2 * kStreams}),
      device_(context->device),
      timeout_(timeout),
      context_(std::move(context)),
      watchdog_(runtime.reactor),
      thread_name_("kvflow-" + std::string(device_.kind())),
      thread_(runtime.monitor, 1, thread_name_.c_str()),
      copiers_(runtime.monitor, kStreams, thread_name_.c_str()),
      waits_(runtime.monitor, thread_name_,
             [this](std::shared_ptr<void> event) { dispose(std::move(event)); }) {}

void DeviceMover::dispose(std::shared_ptr<void> resource) {
  // What a task captures is destroyed under the lock, so the task empties a box.
  offload([box = std::make_shared<std::shared_ptr<void>>(std::move(resource))] { box->reset(); });
}

void DeviceMover::shut_down() {
  waits_.stop();
  copiers_.stop();
  {
    Monitor::Lock lock(runtime_.monitor);
    offload([this] {
      idle_streams_.clear();
      context_.reset();
    });
  }
  thread_.stop();
}

void DeviceMover::begin(const JobPointer& job) {
  if (!failure_.ok()) return withdraw(*job, failure_);
  copiers_.run([this, job] {
    if (!job->over()) carry(job);
  });
}

void DeviceMover::withdraw(Job& job, const Status& why) {
  if (!job.issued) landed(remove(job), why);
}

void DeviceMover::after(std::shared_ptr<StreamEvent> event, std::shared_ptr<Operation> operation,
                        EventWaits::Done done) {
  failure_.ok() ? waits_.add(std::move(event), std::move(operation), std::move(done)) : done(failure_);
}

void DeviceMover::carry(const JobPointer& job) {
  job->issued = true;
  issued_.insert(job.get());
  if (issued_.size() == 1) watch();
  std::unique_ptr<DeviceStream> stream;
  if (!idle_streams_.empty()) {
    stream = std::move(idle_streams_.back());
    idle_streams_.pop_back();
  }
  Status status;
  {
    Monitor::Unlock unlock(runtime_.monitor);
    status = attempt([&] { copy(*job, stream); });
  }
  if (stream) idle_streams_.push_back(std::move(stream));
  issued_.erase(job.get());
  if (issued_.empty()) watchdog_.clear(), failure_ = {};
  if (!status.ok()) status.text = "on " + device_.name() + ", " + status.text;
  landed(remove(*job), status);
}

void DeviceMover::copy(Job& job, std::unique_ptr<DeviceStream>& stream) {
  if (!stream) stream = context_->create_stream();
  bool aborted = false;
  const auto drain = [&] { synchronize(job, *stream, aborted); };
  const Status queued = attempt([&] { stream->copy(job.slice, drain); });
  // A stream goes on after a failed copy, so only this says whether they all worked.
  const Status drained = aborted ? Status() : attempt(drain);
  if (aborted) stream.reset();
  if (!queued.ok() || !drained.ok()) throw Failure(queued.ok() ? drained : queued);
}

void DeviceMover::synchronize(Job& job, DeviceStream& stream, bool& aborted) {
  const auto wait = [&] {
    job.ticks = 0;
    return stream.wait(timeout_);
  };
  const Status status = wait();
  if (status.ok()) return;
  const auto busy = [&] { return wait().code == Code::kDeadline; };
  // An error may come back before the stream is idle, so it is stopped, and destroying it waits for that.
  aborted = true;
  if (!stream.abort() || busy()) {
    {
      Monitor::Lock lock(runtime_.monitor);
      fail_device();
    }
    while (busy()) continue;
  }
  throw Failure(Code::kDevice, status.text);
}

// A blocking copy has no timeout and no abort. Ticks are counted and not timed, so that a pause of this
// process is not taken for a hang.
void DeviceMover::watch() {
  watchdog_.set(now() + std::max(timeout_, 1.0) / kTicksPerTimeout, [this] {
    bool hung = false;
    for (Job* job : issued_) hung |= ++job->ticks > 2 * kTicksPerTimeout;
    hung ? fail_device() : watch();
  });
}

void DeviceMover::fail_device() {
  if (!failure_.ok()) return;
  failure_ = {
      Code::kDevice,
      device_.name() +
          " will not stop a copy; its call waits for that, and new calls on the device fail until then"};
  runtime_.events.post(Event::Kind::kFailed, 0, 0, {}, failure_);
  for_each_job([this](const JobPointer& job) { withdraw(*job, failure_); });
  waits_.fail_all(failure_);
}

}  // namespace kvflow
