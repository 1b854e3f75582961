// Time, as seconds on the monotonic clock.
#pragma once

#include <time.h>

#include <chrono>
#include <limits>

namespace kvflow {

using Seconds = double;

constexpr Seconds kNever = std::numeric_limits<Seconds>::infinity();

inline Seconds now() {
  return std::chrono::duration<Seconds>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

// How long the calling thread has run. Unlike `now`, this is a system call.
inline Seconds thread_cpu_time() {
  timespec time;
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return time.tv_sec + time.tv_nsec * 1e-9;
}

}  // namespace kvflow
