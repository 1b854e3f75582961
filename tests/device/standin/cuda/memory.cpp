// Allocating and pinning memory, and what the driver says of an address.
#include <cstring>

#include "cuda.h"

namespace standin::cuda {
namespace {

constexpr unsigned kPortableAndMapped = 3, kReadOnly = 8;
enum Attribute {
  kMemoryType = 2,
  kDevicePointer = 3,
  kOrdinal = 9,
  kHasLegacyIpc = 10,
  kRangeStart = 11,
  kRangeSize = 12,
  kAccessFlags = 16,
};
// Far from any mapping, so that a kernel which ignored it would fault.
constexpr uint64_t kOtherAddress = uint64_t{1} << 60;

template <class T>
void give(void* out, T value) {
  std::memcpy(out, &value, sizeof value);
}

// False for an address that the driver does not know, whose attributes are 0.
bool get_attribute(void* out, int attribute, uint64_t address) {
  const auto found = allocation(address);
  // Of a mapping, these two give the whole reserved range, mapped or not.
  auto range = reservation_at(address);
  if (found && !range.second) range = {reinterpret_cast<uint64_t>(found->address), found->nbytes};
  const bool on_host = found && found->device == kHost;
  const bool elsewhere =
      found && found->kind == Allocation::kRegistered && state().settings["no_host_pointer"];
  switch (attribute) {
    case kMemoryType:
      give<unsigned>(out, !found ? 0 : on_host ? 1 : 2);
      break;
    case kOrdinal:
      give<int>(out, !found ? -2 : on_host ? 0 : ordinal_of(found->device));
      break;
    case kHasLegacyIpc:
      give<int>(out, found && found->kind == Allocation::kPlain);
      break;
    case kRangeStart:
      give(out, range.first);
      break;
    case kRangeSize:
      give(out, range.second);
      break;
    case kDevicePointer:
      current_gpu();
      give(out, found ? address + elsewhere * kOtherAddress : 0);
      break;
    case kAccessFlags:
      give(out, found ? found->device == kHost ? found->access[0] : access_of(*found, current_gpu()) : 0);
      break;
    default:
      insist(false, "an attribute that the stand-in lacks");
  }
  return range.second;
}

void pin(void* address, unsigned flags) {
  insist((flags & ~kReadOnly) == kPortableAndMapped, "pinned memory that some kernel may not reach");
  allocation_at(Vendor::kCuda, address)->access[0] = flags & kReadOnly ? kRead : kReadWrite;
}

}  // namespace

unsigned access_of(const Allocation& memory, int gpu) {
  if (memory.kind == Allocation::kRegistered && state().settings["no_host_pointer"]) return 0;
  if (memory.device == kHost) return memory.access[0];
  // Peer access does not cover these, and an import is mapped only for the context that opened it.
  if (memory.kind == Allocation::kMapped || memory.kind == Allocation::kImported) return memory.access[gpu];
  return memory.device == gpu || state().reaches[gpu][memory.device] ? kReadWrite : 0;
}

EXPORT int cuMemAlloc_v2(uint64_t* address, size_t nbytes) {
  return unsafe_call("cuMemAlloc", [&](Lock&) {
    insist(nbytes > 0, "allocation of no bytes");
    const int file = new_shareable_file(current_gpu(), nbytes);
    *address = uint64_t(add_device_memory(Allocation::kPlain, current_gpu(), nbytes, file)->address);
  });
}

EXPORT int cuMemHostAlloc(void** address, size_t nbytes, unsigned flags) {
  return unsafe_call(__func__, [&](Lock&) { pin(*address = allocate_pinned(Vendor::kCuda, nbytes), flags); });
}

EXPORT int cuMemFreeHost(void* address) {
  return release_call(__func__, [&](Lock&) { release(Vendor::kCuda, address, {Allocation::kPinned}); });
}

EXPORT int cuMemHostRegister_v2(void* address, size_t nbytes, unsigned flags) {
  return unsafe_call("cuMemHostRegister", [&](Lock&) {
    insist(nbytes > 0, "allocation of no bytes");
    if (allocation_at(Vendor::kCuda, address)) throw Failure{kAlreadyRegistered, "registered already"};
    pin(add_pinned(Vendor::kCuda, Allocation::kRegistered, static_cast<char*>(address), nbytes)->address,
        flags);
  });
}

EXPORT int cuMemHostUnregister(void* address) {
  return release_call(__func__, [&](Lock&) { release(Vendor::kCuda, address, {Allocation::kRegistered}); });
}

EXPORT int cuPointerGetAttribute(void* out, int attribute, uint64_t address) {
  return context_call(__func__, [&](Lock&) {
    if (!get_attribute(out, attribute, address)) throw Failure{kInvalidValue, "an unknown address"};
  });
}

EXPORT int cuPointerGetAttributes(unsigned count, int* attributes, void** outs, uint64_t address) {
  return driver_call(__func__, [&](Lock&) {
    for (unsigned i = 0; i < count; ++i) get_attribute(outs[i], attributes[i], address);
  });
}

EXPORT int cuMemGetAddressRange_v2(uint64_t* base, size_t* nbytes, uint64_t address) {
  return context_call("cuMemGetAddressRange", [&](Lock&) {
    const auto found = allocation(address);
    if (!found || found->device == kHost) throw Failure{kNotFound, "not in an allocation"};
    if (found->device != current_gpu() && !found->access[current_gpu()])
      throw Failure{kNotFound, "memory of another context"};
    *base = uint64_t(found->address), *nbytes = found->nbytes;
  });
}

}  // namespace standin::cuda
