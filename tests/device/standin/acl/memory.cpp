// Allocating memory, and saying where an address lies.
#include "acl.h"

namespace standin {
namespace {

constexpr int kHugePagesOnly = 1;

int allocate_on_device(const char* name, void** address, size_t nbytes, Allocation::Kind kind) {
  return call(name, [&](Lock&) {
    int device = current_device();
    insist(nbytes > 0, "allocation of no bytes");
    if (kind == Allocation::kExpandable) nbytes += -nbytes % kHugePageNbytes;
    *address = add_device_memory(kind, device, nbytes, new_memory_file(nbytes))->address;
  });
}

}  // namespace

EXPORT int aclrtMalloc(void** address, size_t nbytes, int policy) {
  return allocate_on_device(__func__, address, nbytes,
                            policy == kHugePagesOnly ? Allocation::kHuge : Allocation::kPlain);
}

EXPORT int standin_malloc_expandable(void** address, size_t nbytes, int) {
  return allocate_on_device(__func__, address, nbytes, Allocation::kExpandable);
}

EXPORT int standin_malloc_keyless(void** address, size_t nbytes, int) {
  return allocate_on_device(__func__, address, nbytes, Allocation::kKeyless);
}

EXPORT int aclrtFree(void* address) {
  using A = Allocation;
  return call(__func__, [&](Lock&) {
    current_device();
    release(Vendor::kAcl, address, {A::kPlain, A::kHuge, A::kExpandable, A::kKeyless});
  });
}

EXPORT int aclrtMallocHost(void** address, size_t nbytes) {
  return call(__func__, [&](Lock&) {
    current_device();
    *address = allocate_pinned(Vendor::kAcl, nbytes);
  });
}

EXPORT int aclrtFreeHost(void* address) {
  return call(__func__, [&](Lock&) {
    current_device();
    release(Vendor::kAcl, address, {Allocation::kPinned});
  });
}

struct Attributes {
  Location location;
  uint32_t page_nbytes, reserved[4];
};

EXPORT int aclrtPointerGetAttributes(const void* address, Attributes* attributes) {
  return call(__func__, [&](Lock&) {
    auto found = allocation_at(Vendor::kAcl, address);
    *attributes = {{0, found ? kOnHost : kUnregistered}, uint32_t(found ? found->page_nbytes() : 0), {}};
    if (found && found->device != kHost) attributes->location = {uint32_t(found->device), kOnDevice};
  });
}

}  // namespace standin
