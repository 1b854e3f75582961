// Streams and events, and the limits on them.
#include <chrono>
#include <utility>

#include "acl.h"

namespace standin {
namespace {

constexpr size_t kMaxStreams = 1984, kMaxEvents = 65536, kQueueDepth = 2048;

void* default_streams[kDevices];

void* new_stream() {
  if (streams.size() >= kMaxStreams) throw Failure{kNoStreams, "out of streams"};
  void* const handle = start_stream(current_device(), current_context());
  streams.at(handle)->in_torchs_context = in_default_context();
  return handle;
}

template <class Thing>
std::shared_ptr<Thing> find(const std::map<void*, std::shared_ptr<Thing>>& things, void* handle) {
  int device = current_device();
  auto found = things.find(handle);
  insist(found != things.end(), "unknown stream or event");
  insist(found->second->device == device, "stream or event of another context", kWrongContext);
  return found->second;
}

std::shared_ptr<Stream> find_stream(void* handle) {
  void*& fallback = default_streams[current_device()];
  if (!handle && !fallback) fallback = new_stream();
  auto stream = find(streams, handle ? handle : fallback);
  insist(stream->context == current_context(), "stream of another context", kWrongContext);
  return stream;
}

void queue(Stream& stream, Task task) {
  insist(has_room(stream, kQueueDepth), "more than 2048 tasks on a stream", kQueueFull);
  if (task.fails && stream.in_torchs_context)
    violate("a failure in the default context stops torch's streams");
  enqueue(stream, std::move(task));
}

void synchronize(Lock& lock, void* handle, int32_t milliseconds) {
  auto stream = find_stream(handle);
  insist(milliseconds == -1 || milliseconds > 0, "a timeout is -1 or positive");
  uint64_t aborts = stream->aborts;
  auto reached = [&, target = stream->submitted] { return stream->finished >= target; };
  if (milliseconds < 0)
    state().changed.wait(lock, reached);
  else if (!state().changed.wait_for(lock, std::chrono::milliseconds(milliseconds), reached))
    throw Failure{kTimedOut, "the stream is still busy"};
  if (stream->aborts != aborts) throw Failure{kAborted, "the stream was aborted"};
  if (std::exchange(stream->faulted, false)) throw Failure{kMemoryFault, "injected memory fault"};
}

}  // namespace

void submit(Lock& lock, void* handle, const Copy& copy, int kind) {
  auto stream = find_stream(handle);
  int actual =
      (copy.dst.device() == kHost ? 0 : kHostToDevice) + (copy.src.device() == kHost ? 0 : kDeviceToHost);
  insist(actual != kHostToHost, "async copy from host to host", kUnsupported);
  insist(actual == kind, "copy of the wrong kind");
  Copy part = copy;
  if (kind == kDeviceToDevice) part.height = 1;
  for (size_t row = 0; row < copy.height; row += part.height) {
    queue(*stream, new_task({part}));
    part.dst.bytes += part.dst.pitch, part.src.bytes += part.src.pitch;
  }
  if (!copy.dst.memory || !copy.src.memory) state().changed.wait(lock, [&] { return stream->tasks.empty(); });
}

EXPORT int aclrtCreateStream(void** handle) {
  return call(__func__, [&](Lock&) {
    *handle = new_stream();
    ++state().gauges["streams"];
  });
}

EXPORT int aclrtDestroyStream(void* handle) {
  return call(__func__, [&](Lock& lock) {
    auto stream = find(streams, handle);
    state().changed.wait(lock, [&] { return stream->tasks.empty(); });
    destroy_stream(handle);
  });
}

EXPORT int aclrtSynchronizeStream(void* handle) {
  return call(__func__, [&](Lock& lock) { synchronize(lock, handle, -1); });
}

EXPORT int aclrtSynchronizeStreamWithTimeout(void* handle, int32_t milliseconds) {
  return call(__func__, [&](Lock& lock) { synchronize(lock, handle, milliseconds); });
}

EXPORT int aclrtStreamAbort(void* handle) {
  return call(__func__, [&](Lock& lock) {
    auto stream = find_stream(handle);
    bool held = std::exchange(stream->held, true);
    state().changed.wait(lock, [&] { return !stream->copying; });
    while (!stream->tasks.empty()) retire(*stream);
    stream->held = held;
    ++stream->aborts;
  });
}

EXPORT int aclrtSetStreamFailureMode(void* handle, uint64_t stop) {
  return call(__func__, [&](Lock&) {
    find_stream(handle);
    if (stop) violate("stop-on-failure spreads to torch's streams");
  });
}

EXPORT int aclrtCreateEventExWithFlag(void** handle, uint32_t) {
  return call(__func__, [&](Lock&) {
    int device = current_device();
    if (events.size() >= kMaxEvents) throw Failure{kNoEvents, "out of events"};
    events[*handle = new_handle()] = std::make_shared<Event>(Event{device});
    ++state().gauges["events"];
  });
}

EXPORT int aclrtDestroyEvent(void* handle) {
  return call(__func__, [&](Lock&) {
    find(events, handle);
    events.erase(handle);
    --state().gauges["events"];
  });
}

EXPORT int aclrtRecordEvent(void* handle, void* stream) {
  return call(__func__, [&](Lock&) {
    auto event = find(events, handle);
    auto target = find_stream(stream);
    queue(*target, recording(event));
  });
}

EXPORT int aclrtQueryEventStatus(void* handle, int* complete) {
  return call(__func__, [&](Lock&) {
    auto event = find(events, handle);
    if (!event->recorded) violate("an event never recorded reads as complete");
    *complete = event->reached == event->recorded;
  });
}

EXPORT int aclrtSynchronizeEvent(void* handle) {
  return call(__func__, [&](Lock& lock) {
    auto event = find(events, handle);
    if (!event->recorded) violate("an event never recorded reads as complete");
    state().changed.wait(lock, [&, target = event->recorded] { return event->reached >= target; });
  });
}

}  // namespace standin
