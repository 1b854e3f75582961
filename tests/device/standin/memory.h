// Device memory, whose addresses fault when the host touches them, and pinned host memory.
#pragma once

#include <memory>

#include "state.h"

namespace standin {

constexpr int kHost = -1;

struct Allocation {
  // On a device, the bytes are those of `file`, which this takes over.
  Allocation(int device, size_t nbytes, int file);
  Allocation(const Allocation&) = delete;
  ~Allocation();

  const int device;
  const size_t nbytes;
  const int file;
  char* address;  // What callers see.
  char* bytes;    // Where copies go.
  bool imported = false, keyless = false;
  int queued_copies = 0, exports = 0;
};

std::shared_ptr<Allocation> add_allocation(int device, size_t nbytes, int file);
void remove_allocation(const Allocation&);
// Null for ordinary host memory.
std::shared_ptr<Allocation> allocation_at(const void* address);

}  // namespace standin
