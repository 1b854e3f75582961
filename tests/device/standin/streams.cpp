#include "streams.h"

#include <pthread.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <thread>
#include <utility>

namespace standin {
namespace {

constexpr auto kLateness = std::chrono::microseconds(300);

void count_copies(const Task& task, int change) {
  for (auto& copy : task.copies)
    for (auto* end : {&copy.dst, &copy.src})
      if (end->memory) end->memory->queued_copies += change;
  if (!task.copies.empty()) state().gauges["queued_copies"] += change;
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
  bool worked = true;
  if (task.kernel)
    worked = task.kernel();
  else
    for (auto& copy : task.copies) copy.run();
  lock.lock();
  state().gauges["finished_copies"] += !task.copies.empty();
  return worked;
}

// A GPU's fault stops all of its streams, and drops what they have queued.
void fail_gpu(int gpu, Lock& lock) {
  const auto copying = [gpu](const auto& each) {
    const Stream& stream = *each.second;
    return stream.device == gpu && stream.copying && !stream.tasks.front().copies.empty();
  };
  state().changed.wait(lock, [&] { return std::none_of(streams.begin(), streams.end(), copying); });
  state().faults[gpu] = kMemoryFault;
  for (auto& [handle, stream] : streams) {
    while (stream->device == gpu && !stream->copying && !stream->tasks.empty()) retire(*stream);
  }
}

void reach_event(Stream& stream) {
  const Task& task = stream.tasks.front();
  task.event->reached = std::max(task.event->reached, task.record);
  retire(stream);
}

void run_next(Stream& stream, Lock& lock) {
  Task& task = stream.tasks.front();
  if (task.event) return reach_event(stream);
  stream.copying = true;
  const bool worked = run(task, lock);
  stream.copying = false;
  stream.faulted |= !worked;
  if (!worked && stream.device >= kDevices) {
    state().changed.notify_all();
    fail_gpu(stream.device, lock);
  }
  if (!stream.tasks.empty()) retire(stream);
}

void serve(std::shared_ptr<Stream> stream) {
  pthread_setname_np(pthread_self(), "device-stream");
  Lock lock(state().mutex);
  while (true) {
    state().changed.wait(lock,
                         [&] { return (stream->destroyed && stream->tasks.empty()) || can_run(*stream); });
    if (stream->tasks.empty()) return;
    lock.unlock();
    std::this_thread::sleep_for(kLateness);
    lock.lock();
    while (can_run(*stream)) run_next(*stream, lock);
  }
}

}  // namespace

std::map<void*, std::shared_ptr<Stream>>& streams = *new std::map<void*, std::shared_ptr<Stream>>;
std::map<void*, std::shared_ptr<Event>>& events = *new std::map<void*, std::shared_ptr<Event>>;

void Copy::run() const {
  for (size_t row = 0; row < height; ++row)
    memmove(dst.bytes + row * dst.pitch, src.bytes + row * src.pitch, width);
}

void* new_handle() {
  static uintptr_t last = 0x5000'0000'0000;
  return reinterpret_cast<void*>(last += 64);
}

void* start_stream(int device, void* context) {
  auto stream = std::make_shared<Stream>();
  stream->device = device;
  stream->context = context;
  std::thread(serve, stream).detach();
  return streams.emplace(new_handle(), stream).first->first;
}

void destroy_stream(void* handle) {
  streams.extract(handle).mapped()->destroyed = true;
  --state().gauges["streams"];
  state().changed.notify_all();
}

Task new_task(std::vector<Copy> copies) {
  for (auto& [dst, src, width, height] : copies) {
    if (!dst.memory || !src.memory) violate("device task with unpinned memory");
    if (dst.device() == kHost || src.device() == kHost) state().gauges["host_nbytes"] += width * height;
  }
  ++state().gauges["device_tasks"];
  return {std::move(copies), spend("copies_to_fail"), spend("copies_to_hang"), nullptr, 0, nullptr};
}

bool has_room(Stream& stream, size_t depth) {
  while (stream.tasks.size() >= depth && can_run(stream) && stream.tasks.front().event) reach_event(stream);
  return stream.tasks.size() < depth;
}

void enqueue(Stream& stream, Task task) {
  count_copies(task, 1);
  stream.tasks.push_back(std::move(task));
  ++stream.submitted;
  state().changed.notify_all();
}

Task recording(const std::shared_ptr<Event>& event) {
  return {{}, false, false, event, ++event->recorded, nullptr};
}

void retire(Stream& stream) {
  count_copies(stream.tasks.front(), -1);
  stream.tasks.pop_front();
  ++stream.finished;
  state().changed.notify_all();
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

}  // namespace standin
