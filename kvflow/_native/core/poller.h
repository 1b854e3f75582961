// Descriptors to wait on, and what to call when each is ready.
#pragma once

#include <sys/epoll.h>

#include <functional>
#include <memory>
#include <thread>
#include <unordered_map>

#include "core/fd.h"
#include "core/monitor.h"

namespace kvflow {

// An eventfd: `signal` makes it readable until `clear`. Neither needs the lock.
class EventFd {
 public:
  explicit EventFd(int flags = 0);

  int fd() const { return fd_.get(); }
  void signal();
  bool clear();

 private:
  Fd fd_;
};

class Poller {
 public:
  using Handler = std::function<void()>;

  explicit Poller(Monitor& monitor);

  // A handler may be called when nothing is ready, but never after `forget`.
  void watch(int fd, uint32_t events, Handler handler);
  void change(int fd, uint32_t events);
  void forget(int fd);

  // Makes one call of `dispatch` return true, once the lock has been released.
  void wake();

  // Releases the lock while it waits, then calls at most `limit` handlers. Says whether it took a `wake`.
  bool dispatch(int timeout_ms, int limit);

 private:
  Monitor& monitor_;
  Fd epoll_;
  EventFd wakeups_;
  std::unordered_map<int, std::shared_ptr<Handler>> handlers_;
};

// The thread blocks all signals but faults, so that they go to the program's own threads.
std::thread start_thread(const char* name, std::function<void()> body);

}  // namespace kvflow
