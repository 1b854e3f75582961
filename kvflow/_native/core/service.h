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

}  // namespace kvflow
