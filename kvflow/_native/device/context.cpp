#include "device/context.h"

#include <map>

#include "device/acl.h"

namespace kvflow {

void* default_context(int device) {
  static auto& known = *new std::map<std::pair<int, int>, void*>;
  const std::pair key(fork_generation(), device);
  {
    std::lock_guard lock(process_mutex());
    if (known.count(key)) return known[key];
  }
  // Counted, and never undone: the device stays open for as long as its memory may be in use.
  void* context = nullptr;
  acl::check(acl::library().aclrtSetDevice(device), ("opening npu:" + std::to_string(device)).c_str());
  acl::check(acl::library().aclrtGetCurrentContext(&context), "finding a device's context");
  std::lock_guard lock(process_mutex());
  return known[key] = context;
}

OnDevice::OnDevice(int device) {
  const auto& lib = acl::library();
  if (lib.aclrtGetCurrentContext(&before_) != acl::kSuccess) {
    before_ = nullptr;
    lib.aclGetRecentErrMsg();
  }
  void* const context = default_context(device);
  if (context == before_)
    before_ = nullptr;
  else
    acl::check(lib.aclrtSetCurrentContext(context), "entering a device's context");
}

OnDevice::~OnDevice() {
  if (before_) acl::library().aclrtSetCurrentContext(before_);
}

Device place_of(uint64_t address) {
  if (!acl::in_use()) return {};
  acl::PointerFacts facts{};
  acl::check(acl::library().aclrtPointerGetAttributes(reinterpret_cast<void*>(address), &facts),
             "finding a pointer's device");
  if (facts.location.type == acl::kOnDevice) return {static_cast<int32_t>(facts.location.id)};
  return {facts.location.type == acl::kOnHost ? Device::kPinned : Device::kOrdinary};
}

StreamGate::StreamGate(int device, uint64_t stream)
    : device(device), stream(stream), generation_(fork_generation()) {
  const auto& lib = acl::library();
  const OnDevice there(device);
  acl::check(lib.aclrtCreateEventExWithFlag(&event_, acl::kTrackStream), "making an event");
  const Status status = attempt([&] {
    acl::check(lib.aclrtRecordEvent(event_, reinterpret_cast<void*>(stream)), "marking the caller's stream");
  });
  static std::atomic<uint64_t> recorded;
  number = ++recorded;
  if (status.ok()) return;
  lib.aclrtDestroyEvent(event_);
  throw Failure(status);
}

StreamGate::~StreamGate() {
  if (generation_ != fork_generation()) return;
  attempt([&] {
    const OnDevice there(device);
    acl::library().aclrtDestroyEvent(event_);
  });
}

bool StreamGate::passed() const {
  int status = 0;
  acl::check(acl::library().aclrtQueryEventStatus(event_, &status), "waiting for the caller's stream");
  return status == acl::kEventComplete;
}

}  // namespace kvflow
