#include "device/npus.h"

#include "device/acl.h"

namespace kvflow {

Npus::Npus(Runtime& runtime, Grants& grants, uint64_t staging_nbytes, Seconds patience)
    : exports(runtime, grants, [this](int device) -> Npu& { return (*this)[device]; }),
      runtime_(runtime),
      patience_(patience) {
  const Pool::Shape shape{kBufferNbytes, staging_nbytes / kBufferNbytes / 2, {Device::kPinned}};
  for (auto& pool : pools_) {
    pool = std::make_unique<Pool>(runtime, grants, shape,
                                  [this](const Pool::Allocated& allocated) { allocate(allocated); });
  }
}

void Npus::use(int device) {
  if (!devices_.count(device)) devices_.emplace(device, std::make_shared<Npu>(runtime_, device, patience_));
}

Mover* Npus::mover(Device src, Device dst) {
  // ACL copies ordinary host memory only by blocking, with no timeout.
  if (src.index == Device::kOrdinary || dst.index == Device::kOrdinary) return nullptr;
  Npu& npu = (*this)[dst.on_host() ? src.index : dst.index];
  return src.on_host() || dst.on_host() || npu.reaches(src.index) ? &npu : nullptr;
}

void Npus::after(std::shared_ptr<Gate> gate, std::shared_ptr<Operation> waiter,
                 std::function<void(const Status&)> passed) {
  const auto ours = std::static_pointer_cast<StreamGate>(gate);
  (*this)[ours->device].after(ours, std::move(waiter), std::move(passed));
}

void Npus::allocate(const Pool::Allocated& allocated) {
  const auto bytes = std::make_shared<std::shared_ptr<char>>();
  // A device that has failed has no thread to spare.
  const auto working = std::find_if(devices_.begin(), std::prev(devices_.end()),
                                    [](auto& each) { return each.second->failure().ok(); });
  if (const Status& failure = working->second->failure(); !failure.ok()) return allocated(nullptr, failure);
  working->second->offload(
      [bytes, device = working->first] {
        void* made = nullptr;
        acl::check(acl::library().aclrtMallocHost(&made, kBufferNbytes), "allocating pinned memory");
        bytes->reset(static_cast<char*>(made), [device](char* pinned) {
          attempt([&] {
            const OnDevice there(device);
            acl::library().aclrtFreeHost(pinned);
          });
        });
      },
      [bytes, allocated](const Status& status) { allocated(*bytes, status); });
}

void Npus::report(std::map<std::string, uint64_t>& stats) const {
  stats["npu_pinned_nbytes"] = (pools_[0]->size() + pools_[1]->size()) * kBufferNbytes;
  stats["npu_failed"] = std::count_if(devices_.begin(), devices_.end(),
                                      [](auto& each) { return !each.second->failure().ok(); });
}

void Npus::stop() {
  {
    Monitor::Lock lock(runtime_.monitor);
    exports.abandon();
  }
  for (const auto& [index, npu] : devices_) npu->shut_down();
  for (auto& pool : pools_) pool.reset();
}

}  // namespace kvflow
