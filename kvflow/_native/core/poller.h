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

class Poller {
 public:
  using Handler = std::function<void()>;

  explicit Poller(Monitor& monitor);

  // A handler may be called when nothing is ready, but never after `forget`.
  void watch(int fd, uint32_t events, Handler handler);
  void change(int fd, uint32_t events);
  void forget(int fd);

  // Releases the lock while it waits, then calls at most `limit` handlers.
  void dispatch(int timeout_ms, int limit);

 private:
  Monitor& monitor_;
  Fd epoll_;
  std::unordered_map<int, std::shared_ptr<Handler>> handlers_;
};

// An eventfd: `signal` makes it readable until `clear`.
class EventFd {
 public:
  explicit EventFd(int flags = 0);

  int fd() const { return fd_.get(); }
  void signal();
  bool clear();

 private:
  Fd fd_;
};

// Signals stay with the program's own threads.
std::thread start_thread(const char* name, std::function<void()> body);

}  // namespace kvflow
