// Ascend NPUs: what any thread may ask of ACL.
#include "device/acl/acl.h"
#include "device/acl/context.h"

namespace kvflow::acl {
namespace {

class AclRuntime final : public DeviceRuntime {
  const char* kind() const override { return kKind; }

  Device locate(uint64_t address) override {
    if (!in_use()) return {};
    PointerAttributes found{};
    check(library().aclrtPointerGetAttributes(reinterpret_cast<void*>(address), &found),
          "finding a pointer's device");
    if (found.location.type == kOnDevice) return {kKind, static_cast<int32_t>(found.location.id)};
    return found.location.type == kOnHost ? Device(kKind, Device::kHost) : Device();
  }

  std::unique_ptr<DeviceContext> open(int index) override {
    const OnDevice opened(index);
    return std::make_unique<Context>(index);
  }

  bool enable_peer_access(int index, int peer) override {
    const OnDevice there(index);
    int32_t can = 0;
    check(library().aclrtDeviceCanAccessPeer(&can, index, peer), "asking for peer access");
    if (can) check(library().aclrtDeviceEnablePeerAccess(peer, 0), "enabling peer access");
    return can;
  }

  std::shared_ptr<void> record_event(int index, uint64_t stream) override {
    const OnDevice there(index);
    void* made = nullptr;
    check(library().aclrtCreateEventExWithFlag(&made, kTrackStream), "making an event");
    const auto event = owned<OnDevice>(index, made, library().aclrtDestroyEvent);
    check(library().aclrtRecordEvent(made, reinterpret_cast<void*>(stream)), "marking the caller's stream");
    return event;
  }

  void wait_for_event(int index, void* event) override {
    enter_default_context(index);
    check(library().aclrtSynchronizeEvent(event), "waiting for the caller's stream");
  }
};

AclRuntime runtime;
const DeviceRuntime::Registration registration(runtime);

}  // namespace
}  // namespace kvflow::acl
