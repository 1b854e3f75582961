// A buffer for each thread, small enough to stay in its core's cache, for gathering short runs.
#pragma once

#include "core/cursor.h"

namespace kvflow {

constexpr size_t kScratchNbytes = 256 << 10;

inline char* scratch() {
  thread_local const std::unique_ptr<char[]> bytes(new char[kScratchNbytes]);
  return bytes.get();
}

}  // namespace kvflow
