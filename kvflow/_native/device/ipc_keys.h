// ACL's keys for device memory that other processes may open. They belong to the process, so engines share
// them. All of this may block, and needs the device's context.
#pragma once

#include <memory>

#include "core/counted.h"
#include "core/memory.h"

namespace kvflow {

// One allocation, as its owner sees it.
struct IpcKey {
  uint64_t address = 0, nbytes = 0;
  char text[72] = {};

  bool holds(const Tensor& tensor) const {
    return address <= tensor.address + tensor.low && tensor.address + tensor.high <= address + nbytes;
  }
};

// One process's use of some keys, which are closed with their last use.
class IpcKeys : Counted {
 public:
  // As the owner. Throws if any of it has no key, as with expandable segments.
  void export_all(const Memory& memory);
  void allow(int32_t pid);
  // As a reader. Gives where each allocation lies in this process.
  std::vector<uint64_t> import_all(const std::vector<IpcKey>& theirs, int device);
  void close();

  std::vector<IpcKey> keys;
};

}  // namespace kvflow
