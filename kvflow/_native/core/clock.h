// Time, as seconds on the monotonic clock.
#pragma once

#include <chrono>
#include <limits>

namespace kvflow {

using Seconds = double;

constexpr Seconds kNever = std::numeric_limits<Seconds>::infinity();

inline Seconds now() {
  return std::chrono::duration<Seconds>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

}  // namespace kvflow
