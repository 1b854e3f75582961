#include "device/cuda/on_device.h"

#include <map>

#include "core/fd.h"
#include "core/memory.h"

namespace kvflow::cuda {

PrimaryContext primary_context(int index) {
  static auto& known = *new std::map<std::pair<int, int>, PrimaryContext>;
  const std::pair key(fork_generation(), index);
  {
    std::lock_guard lock(process_mutex());
    if (const auto found = known.find(key); found != known.end()) return found->second;
  }
  const int started = library().cuInit(0);
  check(started, started == kNotStarted ? "starting CUDA, which a forked child cannot do once its parent has,"
                                        : "starting CUDA");
  const std::string doing = "opening " + Device(kKind, index).name();
  PrimaryContext context{};
  check(library().cuDeviceGet(&context.device, index), doing.c_str());
  check(library().cuDevicePrimaryCtxRetain(&context.handle, context.device), doing.c_str());
  std::lock_guard lock(process_mutex());
  return known[key] = context;
}

OnDevice::OnDevice(int index) {
  void* const context = primary_context(index).handle;
  check(library().cuCtxPushCurrent(context), "entering a device's context");
  library().cuThreadExchangeStreamCaptureMode(&capture_mode_);
}

OnDevice::~OnDevice() {
  library().cuThreadExchangeStreamCaptureMode(&capture_mode_);
  void* left = nullptr;
  library().cuCtxPopCurrent(&left);
}

std::shared_ptr<void> new_event(int index) {
  void* made = nullptr;
  check(library().cuEventCreate(&made, kWaitersSleep | kNoTiming), "making an event");
  return owned<OnDevice>(index, made, library().cuEventDestroy);
}

std::shared_ptr<void> allocate_host(int index, size_t nbytes) {
  void* made = nullptr;
  check(library().cuMemHostAlloc(&made, nbytes, kAllocatePortable | kAllocateMapped),
        "allocating pinned memory");
  return owned<OnDevice>(index, made, library().cuMemFreeHost);
}

}  // namespace kvflow::cuda
