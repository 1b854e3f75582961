// The threads that move bytes.
#pragma once

#include <deque>
#include <vector>

#include "core/poller.h"
#include "core/turns.h"

namespace kvflow {

// Tasks and handlers are called with the lock held, and release it around their copies.
class Workers {
 public:
  Workers(Monitor& monitor, int count, const char* name = "kvflow-worker");
  ~Workers() { stop(); }

  int count() const { return static_cast<int>(threads_.size()); }
  // Watch with EPOLLONESHOT, so that one worker at a time gets a descriptor.
  Poller& poller() { return poller_; }
  void run(std::function<void()> task);
  Turns& turns() { return turns_; }

  // Called without the lock. Tasks that are queued still run.
  void stop();

 private:
  void work();
  void take_task();

  Monitor& monitor_;
  Poller poller_;
  Bell bell_;
  Turns turns_;
  std::deque<std::function<void()>> tasks_;
  bool stopping_ = false;
  std::vector<std::thread> threads_;
};

}  // namespace kvflow
