#include "device/devices.h"

namespace kvflow {

void Devices::open(Device device, uint64_t staging_nbytes, Seconds copy_timeout) {
  if (movers_.count(device)) return;
  const auto mover =
      std::make_shared<DeviceMover>(runtime_, runtime_of(device).open(device.index()), copy_timeout);
  const Device pinned(device.kind(), Device::kHost);
  std::vector<std::tuple<Device, Device, Mover*>> routes{
      {device, device, mover.get()}, {pinned, device, mover.get()}, {device, pinned, mover.get()}};
  // Peer access is settled now, since copies are routed under the lock.
  for (const auto& [other, its_mover] : movers_) {
    if (enable_peer_access(device, other)) routes.emplace_back(other, device, mover.get());
    if (enable_peer_access(other, device)) routes.emplace_back(device, other, its_mover.get());
  }
  Monitor::Lock lock(runtime_.monitor);
  movers_.emplace(device, mover);
  if (const std::string& warning = mover->context().warning; !warning.empty())
    runtime_.events.post(Event::Kind::kWarned, 0, 0, {},
                         {Code::kDevice, "on " + device.name() + ", " + warning});
  staging_nbytes_ = staging_nbytes;
  for (const auto& [src, dst, by] : routes) pools_.add_route(src, dst, *by);
  pools_.add_pinned(pinned, staging_nbytes, [this, pinned](const Pool::Allocated& allocated) {
    allocate_pinned(pinned.kind(), allocated);
  });
}

void Devices::stop() {
  decltype(movers_) stopping;
  {
    Monitor::Lock lock(runtime_.monitor);
    pools_.drop_devices();
    stopping.swap(movers_);
  }
  for (const auto& [device, mover] : stopping) mover->shut_down();
}

DeviceMover& Devices::operator[](Device device) const {
  const auto found = movers_.find(device);
  if (found == movers_.end()) throw Failure(Code::kInvalid, "the engine has no memory on " + device.name());
  return *found->second;
}

void Devices::allocate_pinned(std::string_view kind, const Pool::Allocated& allocated) {
  // A device that has failed may never answer, so prefer any other.
  DeviceMover* chosen = nullptr;
  for (const auto& [device, mover] : movers_) {
    if (device.kind() == kind && (!chosen || !chosen->failure().ok())) chosen = mover.get();
  }
  if (!chosen->failure().ok()) return allocated(nullptr, chosen->failure());
  const auto bytes = std::make_shared<std::shared_ptr<char>>();
  chosen->offload(
      [chosen, bytes] { *bytes = chosen->context().allocate_pinned(StagingPools::kPinnedNbytes); },
      [chosen, bytes, allocated](const Status& status) {
        if (!status.ok()) return allocated(nullptr, status);
        allocated({bytes->get(), [chosen, bytes](char*) { chosen->dispose(std::move(*bytes)); }}, {});
      });
}

void Devices::report(std::map<std::string, uint64_t>& stats) const {
  for (const auto& [device, mover] : movers_) {
    const std::string kind(device.kind());
    stats[kind + "_pinned_nbytes"] = pools_.pinned_nbytes(device);
    stats[kind + "_failed"] += !mover->failure().ok();
    stats[kind + "_tasks"] += mover->context().tasks;
  }
}

}  // namespace kvflow
