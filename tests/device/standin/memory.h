// Device memory, whose addresses fault when the host touches them, and pinned host memory.
#pragma once

#include <memory>

#include "state.h"

#pragma GCC visibility push(default)
namespace standin {

constexpr int kHost = -1;
constexpr size_t kPageNbytes = 4096, kHugePageNbytes = 2 << 20;

enum class Vendor { kAcl, kCuda };

struct Allocation {
  enum Kind {
    kPlain,
    kHuge,
    kExpandable,  // As torch's expandable segments: a row of mappings, each of one huge page.
    kKeyless,     // The driver refuses to export it.
    kImported,
    kMapped,      // In a range of addresses that the caller has reserved.
    kPinned,      // The driver's own host pages.
    kRegistered,  // The caller's own pages.
  };

  size_t page_nbytes() const { return kind == kHuge || kind == kExpandable ? kHugePageNbytes : kPageNbytes; }

  Vendor vendor;
  Kind kind;
  int device;
  size_t nbytes;
  char* address;  // What callers see.
  char* bytes;    // Where copies go.
  int file = -1;  // On a device, it holds the bytes.
  int queued_copies = 0, exports = 0;
  // HIXL's. A READ is unfinished until its caller has heard that it completed.
  int registrations = 0, unfinished_reads = 0;
  bool abandoned = false;
  // CUDA's, for a mapping: what each device may do to it.
  unsigned access[2 * kDevices] = {};
};

// Holds a device's bytes.
int new_memory_file(size_t nbytes);
// The bytes are those of `file` from `offset` on. This takes the file over. `at` is for a mapping.
std::shared_ptr<Allocation> add_device_memory(Allocation::Kind, int device, size_t nbytes, int file,
                                              size_t offset = 0, char* at = nullptr);
void* allocate_pinned(Vendor, size_t nbytes);
std::shared_ptr<Allocation> add_pinned(Vendor, Allocation::Kind, char* address, size_t nbytes);
// Checks that the caller may free it, and that it is of one of these kinds.
void release(Vendor, void* address, std::initializer_list<Allocation::Kind> kinds);
void remove_allocation(const Allocation&);
// Null for ordinary host memory, and for the other vendor's.
std::shared_ptr<Allocation> allocation_at(Vendor, const void* address);

}  // namespace standin
#pragma GCC visibility pop
