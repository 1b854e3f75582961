#include "device/cuda/pointers.h"

#include <cinttypes>

#include "device/cuda/on_device.h"

namespace kvflow::cuda {
namespace {

constexpr size_t kFarPitch = 1 << 20;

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

Range mapping_on(int index, uint64_t address) {
  const OnDevice there(index);
  return mapping_at(address);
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
  int code = library().cuMemGetAddressRange(&begin, &nbytes, address);
  if (code == kSuccess && address - begin >= nbytes) code = kNotFound;
  if (code != kSuccess) {
    char doing[64];
    snprintf(doing, sizeof doing, "finding GPU memory at %#" PRIx64, address);
    check(code, doing);
  }
  return {begin, begin + nbytes};
}

bool AddressCheck::kernel_reaches(uint64_t first, size_t width, size_t height, size_t pitch) {
  // Two far blocks of a paged cache are rows too, and there may be hundreds of mappings between them.
  if (pitch < kFarPitch) return kernel_reaches({first, first + (height - 1) * pitch + width});
  bool reached = true;
  for (uint64_t row = first; height-- > 0; row += pitch) reached &= kernel_reaches({row, row + width});
  return reached;
}

size_t AddressCheck::in_one_piece(uint64_t address, size_t nbytes) {
  const Known& known = find(address);
  return known.pageable ? nbytes : std::min<size_t>(nbytes, known.range.end - address);
}

bool AddressCheck::kernel_reaches(Range range) {
  bool reached = true;
  while (range.begin < range.end) {
    const Known& known = find(range.begin);
    if (known.pageable) return false;
    reached &= known.reached;
    range.begin = known.range.end;
  }
  return reached;
}

const AddressCheck::Known& AddressCheck::find(uint64_t address) {
  if (last_.range.begin <= address && address < last_.range.end) return last_;
  const auto found = known_.upper_bound(address);
  if (found != known_.end() && found->second.range.begin <= address) return last_ = found->second;
  last_ = ask(address);
  if (!last_.pageable) known_[last_.range.end] = last_;
  return last_;
}

AddressCheck::Known AddressCheck::ask(uint64_t address) const {
  const Range range = memory_.on_host() ? pinned_range_at(address) : mapping_on(memory_.index(), address);
  if (address < range.begin || address >= range.end) return {{address, address + 1}, false, true};
  // Pinned memory may have another address on the device, and another device's may be closed to this one.
  uint64_t in_kernels = 0;
  unsigned access = 0;
  return {range, library().cuPointerGetAttribute(&in_kernels, kDevicePointer, address) == kSuccess &&
                     library().cuPointerGetAttribute(&access, kAccessFlags, address) == kSuccess &&
                     in_kernels == address && (access & access_) == access_};
}

}  // namespace kvflow::cuda
