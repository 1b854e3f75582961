#include "device/cuda/pointers.h"

#include <cinttypes>

#include "device/cuda/on_device.h"

namespace kvflow::cuda {
namespace {

// Both are 0 for an address that the driver does not know.
template <class First, class Second>
int get_attributes(uint64_t address, int first_name, First& first, int second_name, Second& second) {
  int names[] = {first_name, second_name};
  void* values[] = {&first, &second};
  return library().cuPointerGetAttributes(2, names, values, address);
}

Range pinned_range_at(uint64_t address) {
  uint64_t begin = 0, nbytes = 0;
  check(get_attributes(address, kRangeStart, begin, kRangeSize, nbytes), "checking an address");
  return {begin, begin + nbytes};
}

}  // namespace

Device locate(uint64_t address) {
  if (!in_use()) return {};
  // A driver that is too old for kvflow must not get in the way of host memory.
  static const bool usable = attempt(library).ok();
  if (!usable) return {};
  int type = 0, ordinal = 0;
  const int code = get_attributes(address, kMemoryType, type, kOrdinal, ordinal);
  if (code == kNotStarted || code == kShutDown || code == kNoDevice) return {};
  check(code, "finding a pointer's device");
  if (type == kDeviceMemory) return {kKind, ordinal};
  return type == kHostMemory ? Device(kKind, Device::kHost) : Device();
}

Range mapping_at(uint64_t address) {
  uint64_t begin = 0;
  size_t nbytes = 0;
  if (const int code = library().cuMemGetAddressRange(&begin, &nbytes, address); code != kSuccess) {
    char doing[64];
    snprintf(doing, sizeof doing, "finding GPU memory at %#" PRIx64, address);
    check(code, doing);
  }
  return {begin, begin + nbytes};
}

bool AddressCheck::kernel_reaches(Range range) {
  bool reached = true;
  while (range.begin < range.end) {
    if (range.begin < last_.range.begin || range.begin >= last_.range.end) last_ = find(range.begin);
    if (on_host_ && !last_.reached) return false;
    reached &= last_.reached;
    range.begin = last_.range.end;
  }
  return reached;
}

const AddressCheck::Known& AddressCheck::find(uint64_t address) {
  const auto found = known_.upper_bound(address);
  if (found != known_.end() && found->second.range.begin <= address) return found->second;
  const Known asked = ask(address);
  return known_[asked.range.end] = asked;
}

AddressCheck::Known AddressCheck::ask(uint64_t address) const {
  const Range range = on_host_ ? pinned_range_at(address) : mapping_at(address);
  if (address < range.begin || address >= range.end) return {{address, address + 1}, false};
  // Pinned memory may have another address on the device, and another device's may be closed to this one.
  uint64_t in_kernels = 0;
  unsigned access = 0;
  return {range, library().cuPointerGetAttribute(&in_kernels, kDevicePointer, address) == kSuccess &&
                     library().cuPointerGetAttribute(&access, kAccessFlags, address) == kSuccess &&
                     in_kernels == address && (access & access_) == access_};
}

}  // namespace kvflow::cuda
