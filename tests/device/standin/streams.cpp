#include "streams.h"

#include <pthread.h>

#include <chrono>
#include <deque>
#include <thread>
#include <utility>

namespace standin {
namespace {

constexpr size_t kMaxStreams = 1984, kMaxEvents = 65536, kQueueDepth = 2048;
constexpr auto kLateness = std::chrono::microseconds(300);

struct Event {
  int device;
  uint64_t recorded = 0, reached = 0;
};

struct Task {
  std::vector<Copy> copies;
  bool fails = false, hangs = false;
  std::shared_ptr<Event> event;
  uint64_t record = 0;
};

struct Stream {
  int device;
  void* context;
  bool in_torchs_context;
  std::deque<Task> tasks;
  uint64_t submitted = 0, finished = 0, aborts = 0;
  bool held = false, copying = false, faulted = false, destroyed = false;
};

auto& streams = *new std::map<void*, std::shared_ptr<Stream>>;
auto& events = *new std::map<void*, std::shared_ptr<Event>>;
void* default_streams[kDevices];

// Never reused, so that a stale handle is always noticed.
void* new_handle() {
  static uintptr_t last = 0x5000'0000'0000;
  return reinterpret_cast<void*>(last += 64);
}

void count_copies(const Task& task, int change) {
  for (auto& copy : task.copies)
    for (auto* end : {&copy.dst, &copy.src})
      if (end->memory) end->memory->queued_copies += change;
  if (!task.copies.empty()) state().gauges["queued_copies"] += change;
}

void retire(Stream& stream) {
  count_copies(stream.tasks.front(), -1);
  stream.tasks.pop_front();
  ++stream.finished;
  state().changed.notify_all();
}

bool can_run(const Task& task) {
  if (task.hangs && state().settings["hanging"]) return false;
  return task.copies.empty() || !state().settings["paused"];
}

bool can_run(const Stream& stream) {
  return !stream.tasks.empty() && !stream.held && can_run(stream.tasks.front());
}

// False if it fails.
bool run(const Task& task, Lock& lock) {
  if (task.fails) return false;
  lock.unlock();
  for (auto& copy : task.copies) copy.run();
  lock.lock();
  ++state().gauges["finished_copies"];
  return true;
}

void run_next(Stream& stream, Lock& lock) {
  Task& task = stream.tasks.front();
  if (task.event) {
    task.event->reached = std::max(task.event->reached, task.record);
  } else {
    stream.copying = true;
    if (!run(task, lock)) stream.faulted = true;
    stream.copying = false;
  }
  retire(stream);
}

void serve(std::shared_ptr<Stream> stream) {
  pthread_setname_np(pthread_self(), "npu-stream");
  Lock lock(state().mutex);
  while (true) {
    state().changed.wait(lock, [&] { return stream->destroyed || can_run(*stream); });
    if (stream->destroyed) return;
    lock.unlock();
    std::this_thread::sleep_for(kLateness);
    lock.lock();
    while (can_run(*stream)) run_next(*stream, lock);
  }
}

void* start_stream() {
  auto stream = std::make_shared<Stream>();
  stream->device = current_device();
  stream->context = current_context();
  stream->in_torchs_context = in_default_context();
  if (streams.size() >= kMaxStreams) throw Failure{kNoStreams, "out of streams"};
  std::thread(serve, stream).detach();
  return streams.emplace(new_handle(), stream).first->first;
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
  if (!handle && !fallback) fallback = start_stream();
  auto stream = find(streams, handle ? handle : fallback);
  insist(stream->context == current_context(), "stream of another context", kWrongContext);
  return stream;
}

void enqueue(Stream& stream, Task task) {
  insist(stream.tasks.size() < kQueueDepth, "more than 2048 tasks on a stream", kQueueFull);
  if (task.fails && stream.in_torchs_context)
    violate("a failure in the default context stops torch's streams");
  count_copies(task, 1);
  stream.tasks.push_back(std::move(task));
  ++stream.submitted;
  state().changed.notify_all();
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

Task new_task(std::vector<Copy> copies) {
  for (auto& [dst, src, width, height] : copies) {
    if (!dst.memory || !src.memory) violate("device task with unpinned memory");
    if (dst.device() == kHost || src.device() == kHost) state().gauges["host_nbytes"] += width * height;
  }
  ++state().gauges["device_tasks"];
  return {std::move(copies), spend("copies_to_fail"), spend("copies_to_hang"), nullptr, 0};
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
    enqueue(*stream, new_task({part}));
    part.dst.bytes += part.dst.pitch, part.src.bytes += part.src.pitch;
  }
  if (!copy.dst.memory || !copy.src.memory) state().changed.wait(lock, [&] { return stream->tasks.empty(); });
}

void run_batch(Lock& lock, std::vector<Copy> copies) {
  const Task task = new_task(std::move(copies));
  count_copies(task, 1);
  state().changed.wait(lock, [&] { return can_run(task); });
  const bool worked = run(task, lock);
  count_copies(task, -1);
  if (!worked) throw Failure{kMemoryFault, "injected memory fault"};
}

// As a long kernel would, keeps what is queued on a stream from running.
EXPORT void standin_hold(void* handle, int held) {
  Lock lock(state().mutex);
  streams.at(handle)->held = held;
  state().changed.notify_all();
}

EXPORT int aclrtCreateStream(void** handle) {
  return call(__func__, [&](Lock&) {
    *handle = start_stream();
    ++state().gauges["streams"];
  });
}

EXPORT int aclrtDestroyStream(void* handle) {
  return call(__func__, [&](Lock& lock) {
    auto stream = find(streams, handle);
    state().changed.wait(lock, [&] { return stream->tasks.empty(); });
    stream->destroyed = true;
    streams.erase(handle);
    --state().gauges["streams"];
    state().changed.notify_all();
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
    enqueue(*find_stream(stream), {{}, false, false, event, event->recorded + 1});
    ++event->recorded;
  });
}

EXPORT int aclrtQueryEventStatus(void* handle, int* complete) {
  return call(__func__, [&](Lock&) {
    auto event = find(events, handle);
    if (!event->recorded) violate("an event never recorded reads as complete");
    *complete = event->reached == event->recorded;
  });
}

}  // namespace standin
