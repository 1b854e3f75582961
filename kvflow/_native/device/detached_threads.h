// Threads for calls that nothing can interrupt and that may never return, so that an engine must not wait for
// them when it stops. One is started whenever all are busy.
#pragma once

#include <memory>
#include <string>

#include "core/monitor.h"
#include "core/status.h"

namespace kvflow {

class DetachedThreads {
 public:
  DetachedThreads(Monitor& monitor, std::string name);
  ~DetachedThreads() { stop(); }

  // Called under the lock. Runs `work` without it, and then `done` with it and with what `work` threw. What
  // the two capture is dropped without the lock, perhaps after the engine. Throws if no thread can be
  // started.
  void offload(std::function<void()> work, std::function<void(const Status&)> done);
  // Called without the lock. No `done` runs afterwards, and each thread ends when its `work` does.
  void stop();

 private:
  struct Shared;

  static void serve(Shared& shared);

  std::shared_ptr<Shared> shared_;
};

}  // namespace kvflow
