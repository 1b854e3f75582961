// What the driver knows of an address.
#pragma once

#include <map>

#include "core/memory.h"

namespace kvflow::cuda {

struct Range {
  uint64_t begin = 0, end = 0;
};

// As `DeviceRuntime::locate`. It needs no context, and does not start the driver.
Device locate(uint64_t address);
// The allocation of device memory that holds this byte, or in a reserved range the one mapping. Throws if
// there is none. It is called in the context of the device that has the memory.
Range mapping_at(uint64_t address);

// Checks the addresses of one end of a copy, in the device's context. A kernel that touched a bad one would
// end that context for the whole process. Memory may be freed or unmapped while it is registered, so what
// this finds is kept for only one slice.
class AddressCheck {
 public:
  // `access` is `kReadable` or `kWritable`.
  AddressCheck(Device memory, unsigned access) : memory_(memory), access_(access) {}

  // If not, only plain copies may touch those rows, since the driver checks them itself. Throws if they
  // should be device memory and are not, which the driver would take for the host's.
  bool kernel_reaches(uint64_t first, size_t width, size_t height, size_t pitch);
  // How many of these bytes one plain copy may take. It cannot leave an allocation, and serving engines pin
  // their pools in parts.
  size_t in_one_piece(uint64_t address, size_t nbytes);

 private:
  struct Known {
    Range range;
    bool reached = false, pageable = false;
  };

  bool kernel_reaches(Range range);
  const Known& find(uint64_t address);
  Known ask(uint64_t address) const;

  const Device memory_;
  const unsigned access_;
  std::map<uint64_t, Known> known_;  // By their ends.
  Known last_;
};

}  // namespace kvflow::cuda
