// Streams, each on a thread of its own, and the copies that they carry.
#pragma once

#include <vector>

#include "memory.h"

namespace standin {

enum Kind { kHostToHost, kHostToDevice, kDeviceToHost, kDeviceToDevice };

struct End {
  std::shared_ptr<Allocation> memory;  // Null for ordinary host memory.
  char* bytes;
  size_t pitch;

  int device() const { return memory ? memory->device : kHost; }
};

struct Copy {
  End dst, src;
  size_t width, height;

  void run() const;
};

// Finds both ends, and checks that the current device may copy between them.
Copy resolve(void* dst, size_t dst_pitch, const void* src, size_t src_pitch, size_t width, size_t height);
Copy resolve_flat(void* dst, size_t dst_nbytes, const void* src, size_t nbytes);
// Checks that it goes the way of `kind`, and queues it: as one task, or between devices as one for each row.
void submit(Lock&, void* stream, const Copy&, int kind);
// One task on no stream. It returns when that is over, and nothing aborts it.
void run_batch(Lock&, std::vector<Copy>);

}  // namespace standin
