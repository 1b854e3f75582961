// Streams, events and the capture of graphs. Nothing here takes back what is queued.
#include <unistd.h>

#include <utility>

#include "cuda.h"

namespace standin::cuda {
namespace {

constexpr unsigned kNonBlocking = 1, kWaitersSleep = 1;
constexpr int kGlobal = 0, kRelaxed = 2;
constexpr size_t kQueueDepth = 1024;

void* default_streams[2 * kDevices];
thread_local int capture_mode = kGlobal;
// For each stream that is being captured, whether its graph has been spoilt.
auto& captures = *new std::map<const Stream*, bool>;

bool is_default(void* handle) { return reinterpret_cast<uintptr_t>(handle) <= 1; }

template <class Thing>
std::shared_ptr<Thing> find(const std::map<void*, std::shared_ptr<Thing>>& things, void* handle) {
  const auto found = things.find(handle);
  insist(found != things.end(), "unknown stream or event", kInvalidHandle);
  insist(found->second->device == current_gpu(), "stream or event of another context", kInvalidHandle);
  return found->second;
}

// The default stream depends on every blocking one.
bool would_join_capture(void* handle) {
  for (const auto& [stream, spoilt] : captures) {
    if (is_default(handle) && stream->blocking && stream->device == current_gpu()) return true;
  }
  return false;
}

template <class Reached>
void wait(Lock& lock, Reached&& reached) {
  const int& fault = state().faults[current_gpu()];
  state().changed.wait(lock, [&] { return fault || reached(); });
  if (fault) throw Failure{fault, "a fault"};
}

void create(void** handle, unsigned flags) {
  *handle = start_stream(current_gpu(), nullptr);
  streams.at(*handle)->blocking = !(flags & kNonBlocking);
  ++state().gauges["streams"];
}

}  // namespace

std::shared_ptr<Stream> find_stream(void* handle) {
  void*& fallback = default_streams[current_gpu()];
  if (is_default(handle) && !fallback) fallback = start_stream(current_gpu(), nullptr);
  return find(streams, is_default(handle) ? fallback : handle);
}

void submit(void* handle, Task task) {
  const auto stream = find_stream(handle);
  if (captures.count(stream.get()) || would_join_capture(handle)) {
    for (auto& [captured, spoilt] : captures) spoilt = true;
    insist(false, "work on a stream that is being captured", kWouldJoinCapture);
  }
  // The real one would block the caller.
  if (!has_room(*stream, kQueueDepth)) violate("more than 1024 tasks on a stream");
  enqueue(*stream, std::move(task));
}

void check_safe_during_capture() {
  if (captures.empty() || capture_mode == kRelaxed) return;
  for (auto& [stream, spoilt] : captures) spoilt = true;
  insist(false, "unsafe call while a graph is being captured", kUnsafeInCapture);
}

EXPORT int cuThreadExchangeStreamCaptureMode(int* mode) {
  return driver_call(__func__, [&](Lock&) { std::swap(*mode, capture_mode); });
}

EXPORT int cuStreamBeginCapture_v2(void* handle, int mode) {
  return context_call("cuStreamBeginCapture", [&](Lock&) {
    insist(mode == kGlobal && !is_default(handle), "only global captures, of a stream of one's own");
    captures[find_stream(handle).get()] = false;
  });
}

EXPORT int cuStreamEndCapture(void* handle, void** graph) {
  return context_call(__func__, [&](Lock&) {
    const auto capture = captures.extract(find_stream(handle).get());
    insist(!capture.empty(), "not being captured");
    if (capture.mapped()) throw Failure{kCaptureInvalidated, "the graph was spoilt"};
    *graph = new_handle();
  });
}

EXPORT int cuGraphDestroy(void*) { return 0; }

EXPORT int cuStreamIsCapturing(void* handle, int* status) {
  return context_call(__func__, [&](Lock&) {
    if (would_join_capture(handle)) throw Failure{kWouldJoinCapture, "a blocking stream is being captured"};
    const auto found = captures.find(find_stream(handle).get());
    *status = found == captures.end() ? 0 : 1 + found->second;
  });
}

// The harness makes a caller's streams with this.
EXPORT int cuStreamCreate(void** handle, unsigned flags) {
  return context_call(__func__, [&](Lock&) { create(handle, flags); });
}

EXPORT int cuStreamCreateWithPriority(void** handle, unsigned flags, int) {
  return context_call(__func__, [&](Lock&) {
    if (flags != kNonBlocking) violate("a copy stream that waits for the default stream");
    create(handle, flags);
  });
}

EXPORT int cuStreamDestroy_v2(void* handle) {
  return driver_call("cuStreamDestroy", [&](Lock&) { find(streams, handle), destroy_stream(handle); });
}

EXPORT int cuStreamSynchronize(void* handle) {
  return unsafe_call(__func__, [&](Lock& lock) {
    const auto stream = find_stream(handle);
    wait(lock, [&, target = stream->submitted] { return stream->finished >= target; });
  });
}

// The harness holds a caller's stream with this.
EXPORT int cuStreamWaitValue32_v2(void* stream, uint64_t address, uint32_t least, unsigned) {
  return context_call("cuStreamWaitValue32", [&](Lock&) {
    Task task;
    task.kernel = [least, memory = allocation(address), word = reinterpret_cast<uint32_t*>(address)] {
      while (__atomic_load_n(word, __ATOMIC_ACQUIRE) < least) usleep(200);
      return true;
    };
    submit(stream, std::move(task));
  });
}

EXPORT int cuEventCreate(void** handle, unsigned flags) {
  return context_call(__func__, [&](Lock&) {
    events[*handle = new_handle()] = std::make_shared<Event>(Event{current_gpu(), 0, 0, flags});
    ++state().gauges["events"];
  });
}

EXPORT int cuEventDestroy_v2(void* handle) {
  return driver_call("cuEventDestroy", [&](Lock&) {
    find(events, handle);
    events.erase(handle);
    --state().gauges["events"];
  });
}

EXPORT int cuEventRecord(void* handle, void* stream) {
  return context_call(__func__, [&](Lock&) { submit(stream, recording(find(events, handle))); });
}

// The harness's DLPack producer orders its work with this.
EXPORT int cuStreamWaitEvent(void* stream, void* handle, unsigned) {
  return context_call(__func__, [&](Lock&) {
    Task task;
    task.kernel = [event = find(events, handle), target = find(events, handle)->recorded] {
      Lock lock(state().mutex);
      state().changed.wait(lock, [&] { return event->reached >= target; });
      return true;
    };
    submit(stream, std::move(task));
  });
}

EXPORT int cuEventSynchronize(void* handle) {
  return unsafe_call(__func__, [&](Lock& lock) {
    const auto event = find(events, handle);
    if (!event->recorded) violate("an event never recorded reads as complete");
    if (!(event->flags & kWaitersSleep)) violate("a wait that spins");
    wait(lock, [&, target = event->recorded] { return event->reached >= target; });
  });
}

}  // namespace standin::cuda
