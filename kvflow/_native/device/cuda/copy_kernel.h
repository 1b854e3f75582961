// Loads and launches the kernel of kernel.h.
#pragma once

#include "device/cuda/kernel.h"

namespace kvflow::cuda {

// Its methods are called in the device's context.
class CopyKernel {
 public:
  // The driver compiles it once for each process and device. Throws if it cannot.
  explicit CopyKernel(int index);

  // `tiles` is pinned, and must stay as it is until the kernel has run. `alone` says that no other
  // launch is running.
  void launch(const Tile* tiles, unsigned count, bool alone, void* stream) const;

 private:
  void* function_ = nullptr;
};

}  // namespace kvflow::cuda
