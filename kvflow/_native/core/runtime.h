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

  // This engine's one instance of `T`, made on first use. It lasts for as long as anyone holds it.
  template <class T, class... Arguments>
  std::shared_ptr<T> shared(Arguments&&... arguments) {
    std::weak_ptr<void>& known = instances[typeid(T)];
    auto instance = std::static_pointer_cast<T>(known.lock());
    if (!instance) known = instance = std::make_shared<T>(std::forward<Arguments>(arguments)...);
    return instance;
  }

  std::unordered_map<std::type_index, std::weak_ptr<void>> instances;
  const std::shared_ptr<Counters> counters = std::make_shared<Counters>();
  Monitor monitor;
  Events events;
  Reactor reactor;
  Workers workers;
  // Moves that are under way. Links do not spin while there are any, since that would take a core from them.
  int moves = 0;
};

}  // namespace kvflow
