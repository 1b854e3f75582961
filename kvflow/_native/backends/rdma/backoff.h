// How long a port waits before it tries again what has failed.
#pragma once

#include <algorithm>

#include "core/clock.h"

namespace kvflow {

// `last` is 0 after the first failure.
inline Seconds next_backoff(Seconds last) { return std::clamp(2 * last, 1.0, 60.0); }

}  // namespace kvflow
