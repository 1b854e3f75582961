// Copies between two plans in host memory.
#pragma once

#include "core/cursor.h"

namespace kvflow {

// `total` is the size of the whole transfer: a large one is written past the CPU's caches.
void copy_runs(Cursor& dst, Cursor& src, size_t nbytes, uint64_t total);

// Writes runs to `dst`, past the CPU's caches.
void stream_runs(Cursor& dst, const Run* runs, int count);

}  // namespace kvflow
