// Whether the kernel can pin memory, which `process_vm_readv` and a NIC need of it.
//
// It cannot pin what lies in a driver's own mapping. That includes the host memory which ACL calls pinned.
#pragma once

#include "core/memory.h"

namespace kvflow {

// Makes a system call, and may touch a page at each end of each tensor.
bool is_pinnable(const std::vector<Tensor>& tensors, Device device);

}  // namespace kvflow
