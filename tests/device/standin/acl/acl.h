// What the parts of the stand-in for libascendcl share, also with that for HIXL.
#pragma once

#include "../streams.h"

#pragma GCC visibility push(default)
namespace standin {

struct Location {
  uint32_t id;
  int type;
};
constexpr int kOnHost = 0, kOnDevice = 1, kUnregistered = 2;

enum Kind { kHostToHost, kHostToDevice, kDeviceToHost, kDeviceToDevice };

void* current_context();
int current_device();
bool in_default_context();

// Finds both ends, and checks that the current device may copy between them.
Copy resolve(void* dst, size_t dst_pitch, const void* src, size_t src_pitch, size_t width, size_t height);
Copy resolve_flat(void* dst, size_t dst_nbytes, const void* src, size_t nbytes);
// Checks that it goes the way of `kind`, and queues it: as one task, or between devices as one for each row.
void submit(Lock&, void* stream, const Copy&, int kind);

}  // namespace standin
#pragma GCC visibility pop
