// A buffer for each thread, small enough to stay in its core's cache, for gathering short runs.
#pragma once

#include "core/cursor.h"

namespace kvflow {

constexpr size_t kScratchNbytes = 256 << 10;

// The kernel pays for each I/O vector about what a copy of this size costs.
constexpr size_t kShortRunNbytes = 2048;

// Whether a batch that filled `capacity` vectors is better copied through the scratch buffer.
inline bool short_runs(Cursor::Batch batch, int capacity) {
  return batch.count == capacity && batch.nbytes < capacity * kShortRunNbytes;
}

inline char* scratch() {
  thread_local const std::unique_ptr<char[]> bytes(new char[kScratchNbytes]);
  return bytes.get();
}

}  // namespace kvflow
