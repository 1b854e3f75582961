// The lock, threads and event queue that all parts of one engine share.
#pragma once

#include "core/events.h"
#include "core/reactor.h"
#include "core/workers.h"

namespace kvflow {

struct Runtime {
  explicit Runtime(int worker_count) : reactor(monitor), workers(monitor, worker_count) {}

  Monitor monitor;
  Events events;
  Reactor reactor;
  Workers workers;
  // Moves that have slices to post or to land. Spinning would take a core from them.
  int moves = 0;
};

}  // namespace kvflow
