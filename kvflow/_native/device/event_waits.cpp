#include "device/event_waits.h"

namespace kvflow {
namespace {

// A call that is awaited late has an earlier event than the one being slept on, so it takes another thread.
constexpr int kMaxThreadsForAStream = 4;

}  // namespace

void EventWaits::add(std::shared_ptr<StreamEvent> event, std::shared_ptr<Operation> operation, Done done) {
  streams_[event->stream].in_order.emplace(event->number,
                                           Waiter{event, std::move(operation), std::move(done)});
  watch(event->stream);
}

void EventWaits::watch(uint64_t handle) {
  Stream& stream = streams_.at(handle);
  while (!stream.in_order.empty()) {
    const auto first = stream.in_order.begin();
    Waiter& waiter = first->second;
    if (waiter.has_thread || stream.threads == kMaxThreadsForAStream) return;
    const auto end = [this, &stream, first](const Status& status) {
      Waiter ended = std::move(stream.in_order.extract(first).mapped());
      if (!ended.operation->concluded()) ended.done(status);
      dispose_(std::move(ended.event));
    };
    const Status refused = waiter.operation->concluded() ? Status() : attempt([&] {
      threads_.offload([event = waiter.event] { event->wait(); },
                       [this, &stream, handle, end](const Status& status) {
                         --stream.threads;
                         end(status);
                         watch(handle);
                       });
      waiter.has_thread = true;
      ++stream.threads;
    });
    if (!waiter.has_thread) end(refused);
  }
  streams_.erase(handle);
}

void EventWaits::fail_all(const Status& why) {
  for (const auto& [handle, stream] : streams_) {
    for (const auto& [number, waiter] : stream.in_order) {
      if (!waiter.operation->concluded()) waiter.done(why);
    }
  }
}

void EventWaits::stop() {
  threads_.stop();
  Monitor::Lock lock(monitor_);
  for (auto& [handle, stream] : streams_) {
    for (auto& [number, waiter] : stream.in_order) dispose_(std::move(waiter.event));
  }
  streams_.clear();
}

}  // namespace kvflow
