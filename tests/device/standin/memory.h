// Device memory, whose addresses fault when the host touches them, and pinned host memory.
#pragma once

#include <memory>

#include "state.h"

#pragma GCC visibility push(default)
namespace standin {

constexpr int kHost = -1;
constexpr size_t kPageNbytes = 4096, kHugePageNbytes = 2 << 20;

struct Allocation {
  enum Kind {
    kPlain,
    kHuge,
    kExpandable,  // As torch's expandable segments: a row of mappings, each of one huge page.
    kKeyless,     // The driver refuses to export it.
    kImported,
    kPinned,      // From aclrtMallocHost.
    kRegistered,  // The caller's own pages.
  };

  size_t page_nbytes() const { return kind == kHuge || kind == kExpandable ? kHugePageNbytes : kPageNbytes; }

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
};

// The bytes are those of `file` from `offset` on. This takes the file over.
std::shared_ptr<Allocation> add_device_memory(Allocation::Kind, int device, size_t nbytes, int file,
                                              size_t offset = 0);
void add_pinned(Allocation::Kind, char* address, size_t nbytes);
// Checks that the caller may free it, and that it is of one of these kinds.
void release(void* address, std::initializer_list<Allocation::Kind> kinds);
void remove_allocation(const Allocation&);
// Null for ordinary host memory.
std::shared_ptr<Allocation> allocation_at(const void* address);
// Opens a file of the stand-in's in another process, by its `host_pid`. Gives -1 if it is gone.
int open_theirs(int pid, int file);
// As the host numbers this process, even from inside a container.
int host_pid();

}  // namespace standin
#pragma GCC visibility pop
