// The thread that serves links' frames and runs timers. It never moves bulk bytes.
#pragma once

#include <map>
#include <optional>
#include <vector>

#include "core/clock.h"
#include "core/poller.h"

namespace kvflow {

class Timer;

class Reactor {
 public:
  explicit Reactor(Monitor& monitor);
  ~Reactor() { stop(); }

  Poller& poller() { return poller_; }

  // Calls `step` in a busy loop until it returns false.
  void poll(std::function<bool()> step);

  // Called without the lock.
  void stop();

 private:
  friend class Timer;
  using Timers = std::multimap<Seconds, Timer*>;

  void run();
  void wake_by(Seconds when);
  void fire_timers();

  Monitor& monitor_;
  Poller poller_;
  Timers timers_;
  std::vector<std::function<bool()>> polled_;
  Seconds asleep_until_ = 0;
  bool stopping_ = false;
  std::thread thread_;
};

// Calls back once on the reactor, unless it is cleared or destroyed first.
class Timer {
 public:
  explicit Timer(Reactor& reactor) : reactor_(reactor) {}
  ~Timer() { clear(); }
  Timer(const Timer&) = delete;

  void set(Seconds when, std::function<void()> callback);
  void clear();

 private:
  friend class Reactor;

  Reactor& reactor_;
  std::optional<Reactor::Timers::iterator> entry_;
  std::function<void()> callback_;
};

}  // namespace kvflow
