// GPU memory between processes. A `cuMemAlloc` allocation has a legacy handle, and a row of VMM mappings has
// a descriptor for each. Neither names a device, so it does not matter which ones each process sees.
//
// These are called one at a time, and all but `close_export` in a device's context.
#pragma once

#include "device/cuda/pointers.h"
#include "device/runtime.h"

namespace kvflow::cuda {

// The first byte of a handle.
enum class HandleKind : uint8_t { kLegacy, kVmm };

// The kinds of handle that this process opens. NVIDIA does not say what an exporter's death does to a copy
// out of its memory, and a fault would end the reader's context. So a kind is off until two GPUs have shown
// that it is safe, or KVFLOW_CUDA_IPC names it. That is a variable, since a context belongs to the whole
// process.
class Importable {
 public:
  // Throws if the variable names anything else.
  Importable();

  void check(HandleKind kind) const;
  void check_any() const;

 private:
  bool legacy_ = false, vmm_ = false;
};

// Gives the handle's bytes. The range is whole mappings.
std::string export_range(Range range);
void close_export(const IpcHandle& handle);

// Gives the range's address in this process.
uint64_t import_range(const IpcHandle& handle, const Importable& importable, int index);
void close_import(const IpcHandle& handle);

}  // namespace kvflow::cuda
