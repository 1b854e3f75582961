#include "memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>

namespace standin {
namespace {

auto& allocations = *new std::map<const char*, std::shared_ptr<Allocation>>;

// A device's allocations touch one another, and a copy still cannot span two. Left to the kernel, ours would
// touch only by chance. So each takes the first gap that fits, far below the process's other mappings.
char* first_gap(size_t nbytes) {
  const uintptr_t page = getpagesize();
  const auto round_up = [&](uintptr_t at) { return (at + page - 1) / page * page; };
  uintptr_t at = round_up(reinterpret_cast<uintptr_t>(&first_gap) - (uintptr_t{1} << 37));
  for (const auto& [address, taken] : allocations) {
    const auto begin = reinterpret_cast<uintptr_t>(address);
    if (begin >= at + nbytes) break;
    at = std::max(at, round_up(begin + taken->nbytes));
  }
  return reinterpret_cast<char*>(at);
}

char* map(char* near, size_t nbytes, int protection, int file) {
  // Pinned memory is resident from the start.
  const int own = MAP_PRIVATE | MAP_ANONYMOUS | (protection == PROT_NONE ? 0 : MAP_POPULATE);
  void* address = mmap(near, nbytes, protection, file < 0 ? own : MAP_SHARED, file, 0);
  if (address == MAP_FAILED) throw Failure{kNoMemory, "out of memory"};
  return static_cast<char*>(address);
}

int allocate_on_device(const char* name, void** address, size_t nbytes, bool keyless) {
  return call(name, [&](Lock&) {
    int device = current_device();
    insist(nbytes > 0, "allocation of no bytes");
    int file = memfd_create("npu-memory", MFD_CLOEXEC);
    if (file < 0 || ftruncate(file, nbytes)) throw Failure{kNoMemory, "out of device memory"};
    auto made = add_allocation(device, nbytes, file);
    made->keyless = keyless;
    *address = made->address;
  });
}

size_t release(void* address, bool on_host) {
  current_device();
  auto found = allocation_at(address);
  insist(found && found->address == address && !found->imported && (found->device == kHost) == on_host,
         "freeing what was not allocated");
  if (found->exports) violate("freed while exported");
  remove_allocation(*found);
  return found->nbytes;
}

}  // namespace

Allocation::Allocation(int device, size_t nbytes, int file) : device(device), nbytes(nbytes), file(file) {
  address = map(first_gap(nbytes), nbytes, device == kHost ? PROT_READ | PROT_WRITE : PROT_NONE, -1);
  bytes = device == kHost ? address : map(nullptr, nbytes, PROT_READ | PROT_WRITE, file);
}

Allocation::~Allocation() {
  munmap(bytes, nbytes);
  if (device == kHost) return;
  munmap(address, nbytes);
  close(file);
}

std::shared_ptr<Allocation> add_allocation(int device, size_t nbytes, int file) {
  auto made = std::make_shared<Allocation>(device, nbytes, file);
  return allocations[made->address] = made;
}

void remove_allocation(const Allocation& allocation) {
  if (allocation.queued_copies) violate("released under a queued copy");
  allocations.erase(allocation.address);
}

std::shared_ptr<Allocation> allocation_at(const void* address) {
  auto* at = static_cast<const char*>(address);
  auto after = allocations.upper_bound(at);
  if (after == allocations.begin()) return nullptr;
  auto& found = std::prev(after)->second;
  return at < found->address + found->nbytes ? found : nullptr;
}

EXPORT int aclrtMalloc(void** address, size_t nbytes, int) {
  return allocate_on_device(__func__, address, nbytes, false);
}

// As torch's expandable segments, which have no IPC key.
EXPORT int standin_malloc_keyless(void** address, size_t nbytes, int) {
  return allocate_on_device(__func__, address, nbytes, true);
}

EXPORT int aclrtFree(void* address) {
  return call(__func__, [&](Lock&) { release(address, false); });
}

EXPORT int aclrtMallocHost(void** address, size_t nbytes) {
  return call(__func__, [&](Lock&) {
    current_device();
    insist(nbytes > 0, "allocation of no bytes");
    *address = add_allocation(kHost, nbytes, -1)->address;
    auto& peak = state().gauges["peak_pinned_nbytes"];
    peak = std::max(peak, state().gauges["pinned_nbytes"] += nbytes);
  });
}

EXPORT int aclrtFreeHost(void* address) {
  return call(__func__, [&](Lock&) { state().gauges["pinned_nbytes"] -= release(address, true); });
}

struct Attributes {
  Location location;
  uint32_t page_nbytes, reserved[4];
};

EXPORT int aclrtPointerGetAttributes(const void* address, Attributes* attributes) {
  return call(__func__, [&](Lock&) {
    auto found = allocation_at(address);
    *attributes = {{0, found ? kOnHost : kUnregistered}, 4096, {}};
    if (found && found->device != kHost) attributes->location = {uint32_t(found->device), kOnDevice};
  });
}

}  // namespace standin
