// A part of an engine that exists only where its hardware does, and that all links share.
#pragma once

#include <map>

#include "core/counted.h"
#include "core/runtime.h"

namespace kvflow {

class Service : Counted {
 public:
  virtual ~Service() = default;

  virtual void report(std::map<std::string, uint64_t>& /*stats*/) const {}
  // Called without the lock, once no link, grant or pending is left and the engine's threads have ended.
  virtual void stop() = 0;
};

// An engine does not stop while one exists. Make and drop them under the lock.
class PendingWork {
 public:
  explicit PendingWork(Runtime& runtime) : runtime_(runtime) { ++runtime_.pending_work; }
  PendingWork(const PendingWork& other) : PendingWork(other.runtime_) {}
  ~PendingWork() { --runtime_.pending_work; }

 private:
  Runtime& runtime_;
};

}  // namespace kvflow
