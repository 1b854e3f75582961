// Streams, each on a thread of its own, and the copies that they carry.
#pragma once

#include <deque>
#include <vector>

#include "memory.h"

#pragma GCC visibility push(default)
namespace standin {

struct End {
  std::shared_ptr<Allocation> memory;  // Null for ordinary host memory.
  char* bytes;
  size_t pitch;

  int device() const { return memory ? memory->device : kHost; }
};

struct Copy {
  End dst, src;
  size_t width, height;

  void run() const;
};

struct Event {
  int device;
  uint64_t recorded = 0, reached = 0;
  unsigned flags = 0;
};

struct Task {
  std::vector<Copy> copies;
  bool fails = false, hangs = false;
  std::shared_ptr<Event> event;
  uint64_t record = 0;
  // If set, it runs in place of the copies, which say what it touches. False is a fault.
  std::function<bool()> kernel;
};

struct Stream {
  int device;
  void* context;
  bool in_torchs_context = false;
  std::deque<Task> tasks;
  uint64_t submitted = 0, finished = 0, aborts = 0;
  bool held = false, copying = false, faulted = false, destroyed = false;
  bool blocking = false;  // CUDA's: it is ordered with the default stream.
};

extern std::map<void*, std::shared_ptr<Stream>>& streams;
extern std::map<void*, std::shared_ptr<Event>>& events;

// Never reused, so that a stale handle is always noticed.
void* new_handle();
void* start_stream(int device, void* context);
// What is queued on it still runs.
void destroy_stream(void* handle);
// Counts it, and has it fail or hang if a test has asked for that.
Task new_task(std::vector<Copy> copies);
Task recording(const std::shared_ptr<Event>& event);
// Events that are free to run do not fill it, however late its thread has been scheduled.
bool has_room(Stream&, size_t depth);
void enqueue(Stream&, Task);
// Takes the first task off.
void retire(Stream&);
// One task on no stream. It returns when that is over, and nothing aborts it.
void run_batch(Lock&, std::vector<Copy>);

}  // namespace standin
#pragma GCC visibility pop
