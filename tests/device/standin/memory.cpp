#include "memory.h"

#include <sys/mman.h>
#include <sys/random.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>

namespace standin {
namespace {

auto& allocations = *new std::map<const char*, std::shared_ptr<Allocation>>;

// A device's allocations touch one another, and a copy still cannot span two. Left to the kernel, ours would
// touch only by chance. So each takes the first gap that fits, far below the process's other mappings.
char* first_gap(size_t nbytes, uintptr_t page) {
  const auto round_up = [&](uintptr_t at) { return (at + page - 1) / page * page; };
  uintptr_t at = round_up(reinterpret_cast<uintptr_t>(&first_gap) - (uintptr_t{1} << 37));
  for (const auto& [address, taken] : allocations) {
    const auto begin = reinterpret_cast<uintptr_t>(address);
    if (begin >= at + nbytes) break;
    at = std::max(at, round_up(begin + taken->nbytes));
  }
  return reinterpret_cast<char*>(at);
}

char* map(char* near, size_t nbytes, int protection, int file, size_t offset = 0) {
  void* address =
      mmap(near, nbytes, protection, file < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED, file, offset);
  if (address == MAP_FAILED) throw Failure{kNoMemory, "out of memory"};
  return static_cast<char*>(address);
}

std::shared_ptr<Allocation> add(const Allocation& allocation) {
  const auto destroy = [](Allocation* last) {
    if (last->kind != Allocation::kRegistered) munmap(last->bytes, last->nbytes);
    if (last->device != kHost && last->kind != Allocation::kMapped) munmap(last->address, last->nbytes);
    if (last->device != kHost) close(last->file);
    delete last;
  };
  return allocations[allocation.address] = {new Allocation(allocation), destroy};
}

// Swaps the page for one that the kernel cannot pin, if it has such pages and this user may have another.
void make_secret(char* page) {
  const int file = syscall(SYS_memfd_secret, 0);
  if (file < 0) return;
  const bool mapped = ftruncate(file, kPageNbytes) == 0 &&
                      mmap(page, kPageNbytes, PROT_WRITE, MAP_SHARED | MAP_FIXED, file, 0) == page;
  close(file);
  if (mapped && getrandom(page, 1, GRND_NONBLOCK) == 1) return;  // Past the limit, touching it is a fault.
  mmap(page, kPageNbytes, PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
}

// The kernel cannot pin the driver's pages. A user gets only a few MiB of secret memory, so that is one page
// in each MiB and the last, which stops `ibv_reg_mr` and `vmsplice`. All pages lack PROT_READ, which stops
// `process_vm_readv` and not the CPU.
char* map_unpinnable(size_t nbytes) {
  char* const pages = map(first_gap(nbytes, kPageNbytes), nbytes, PROT_WRITE, -1);
  for (size_t at = 0; at < nbytes; at += 1 << 20) make_secret(pages + at);
  make_secret(pages + (nbytes - 1) / kPageNbytes * kPageNbytes);
  return pages;
}

}  // namespace

int new_memory_file(size_t nbytes) {
  const int file = memfd_create("device-memory", MFD_CLOEXEC);
  if (file < 0 || ftruncate(file, nbytes)) throw Failure{kNoMemory, "out of device memory"};
  return file;
}

void* allocate_pinned(Vendor vendor, size_t nbytes) {
  insist(nbytes > 0, "allocation of no bytes");
  return add_pinned(vendor, Allocation::kPinned, map_unpinnable(nbytes), nbytes)->address;
}

std::shared_ptr<Allocation> add_pinned(Vendor vendor, Allocation::Kind kind, char* address, size_t nbytes) {
  auto& peak = state().gauges["peak_pinned_nbytes"];
  peak = std::max(peak, state().gauges["pinned_nbytes"] += nbytes);
  return add({vendor, kind, kHost, nbytes, address, address});
}

void release(Vendor vendor, void* address, std::initializer_list<Allocation::Kind> kinds) {
  auto found = allocation_at(vendor, address);
  insist(found && found->address == address && std::count(kinds.begin(), kinds.end(), found->kind),
         "freeing what was not allocated");
  if (found->exports) violate("freed while exported");
  if (found->registrations) violate("freed while registered with HIXL");
  if (found->unfinished_reads) violate("freed under a READ that has not completed");
  if (msync(found->bytes, found->nbytes, MS_ASYNC)) violate("unmapped while registered");
  if (found->device == kHost) state().gauges["pinned_nbytes"] -= found->nbytes;
  remove_allocation(*found);
}

std::shared_ptr<Allocation> add_device_memory(Allocation::Kind kind, int device, size_t nbytes, int file,
                                              size_t offset, char* at) {
  Allocation made{device < kDevices ? Vendor::kAcl : Vendor::kCuda,           kind, device, nbytes, nullptr,
                  map(nullptr, nbytes, PROT_READ | PROT_WRITE, file, offset), file};
  made.address = at ? at : map(first_gap(nbytes, made.page_nbytes()), nbytes, PROT_NONE, -1);
  return add(made);
}

void remove_allocation(const Allocation& allocation) {
  if (allocation.queued_copies) violate("released under a queued copy");
  allocations.erase(allocation.address);
}

std::shared_ptr<Allocation> allocation_at(Vendor vendor, const void* address) {
  auto* at = static_cast<const char*>(address);
  auto after = allocations.upper_bound(at);
  if (after == allocations.begin()) return nullptr;
  auto& found = std::prev(after)->second;
  return at < found->address + found->nbytes && found->vendor == vendor ? found : nullptr;
}

}  // namespace standin
