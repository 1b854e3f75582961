// CUDA's contexts, which decide the device that a thread's calls act on, and what is made in them.
#pragma once

#include <memory>

#include "device/cuda/driver.h"
#include "device/owned.h"

namespace kvflow::cuda {

constexpr const char* kKind = "cuda";

// A device's primary context, which is torch's too. It is never released, reset or given flags.
struct PrimaryContext {
  int device;
  void* handle;
};

// The first call starts the driver.
PrimaryContext primary_context(int index);

// Puts this thread in a device's primary context for a while. Meanwhile its calls neither fail nor spoil the
// graph if another thread is capturing one.
class OnDevice {
 public:
  explicit OnDevice(int index);
  ~OnDevice();
  OnDevice(const OnDevice&) = delete;

 private:
  int capture_mode_ = kRelaxedCapture;
};

// These are called in the device's context.
std::shared_ptr<void> new_event(int index);
// Pinned memory that every device's kernels reach.
std::shared_ptr<void> allocate_host(int index, size_t nbytes);

}  // namespace kvflow::cuda
