// The lock, threads and event queue that all parts of one engine share.
#pragma once

#include <typeindex>

#include "core/counters.h"
#include "core/events.h"
#include "core/reactor.h"
#include "core/workers.h"

namespace kvflow {

struct Runtime {
  explicit Runtime(int worker_count) : reactor(monitor), workers(monitor, worker_count) {}

  // The one `Part` that this engine's links share. It lasts for as long as any of them holds it.
  template <class Part, class... Arguments>
  std::shared_ptr<Part> shared(Arguments&&... arguments) {
    std::weak_ptr<void>& known = parts[typeid(Part)];
    auto part = std::static_pointer_cast<Part>(known.lock());
    if (!part) known = part = std::make_shared<Part>(std::forward<Arguments>(arguments)...);
    return part;
  }

  std::unordered_map<std::type_index, std::weak_ptr<void>> parts;
  const std::shared_ptr<Counters> counters = std::make_shared<Counters>();
  Monitor monitor;
  Events events;
  Reactor reactor;
  Workers workers;
  // Moves that have slices to post or to land. Spinning would take a core from them.
  int moves = 0;
};

}  // namespace kvflow
