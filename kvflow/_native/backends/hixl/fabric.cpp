#include "backends/hixl/fabric.h"

namespace kvflow::hixl {

Fabric::Fabric(const Backend::Context& context)
    : runtime(context.runtime),
      devices(context.devices),
      control(runtime.monitor, 4, "kvflow-hixl"),
      reader(runtime.monitor, 1, "kvflow-hixl"),
      grants_(context.grants) {}

Buffers& Fabric::allocated(Device device, uint64_t nbytes) {
  auto& buffers = buffers_[device];
  if (!buffers) buffers = std::make_unique<Buffers>(runtime, grants_, device, nbytes);
  return *buffers;
}

void Fabric::prepare(Device device) {
  if (!opened_.emplace(device, nullptr).second) return;
  // If this fails, `open` tries again, and has a link to tell.
  control.offload([this, device, nbytes = devices.staging_nbytes()] {
    std::lock_guard lock(making_);
    allocated(device, nbytes);
  });
}

void Fabric::open(Device device, const std::string& host, Opened done) {
  const auto found = std::make_shared<Instance*>();
  control.offload(
      [this, device, host, found, nbytes = devices.staging_nbytes()] {
        std::lock_guard lock(making_);
        auto& instance = instances_[{device, host}];
        if (!instance) instance = std::make_unique<Instance>(allocated(device, nbytes), host);
        *found = instance.get();
      },
      [this, device, found, done = std::move(done)](const Status& status) {
        if (*found) opened_[device] = &(*found)->buffers;
        done(*found, status);
      });
}

Buffers& Fabric::buffers(Device device) const {
  const auto found = opened_.find(device);
  if (found == opened_.end() || !found->second)
    throw malformed("a request for a device that HIXL has not opened");
  return *found->second;
}

void Fabric::take_turn(Instance& instance, const std::string& peer, std::function<void()> connect) {
  auto& waiting = turns_[{&instance, peer}];
  waiting.push_back(nullptr);
  waiting.size() == 1 ? connect() : waiting.back().swap(connect);
}

void Fabric::end_turn(Instance& instance, const std::string& peer) {
  auto& waiting = turns_.at({&instance, peer});
  waiting.pop_front();
  if (!waiting.empty()) return runtime.monitor.defer(std::exchange(waiting.front(), nullptr));
  turns_.erase({&instance, peer});
  if (turns_.empty() && disconnected_) std::exchange(disconnected_, nullptr)();
}

void Fabric::when_disconnected(std::function<void()> done) {
  turns_.empty() ? done() : disconnected_.swap(done);
}

void Fabric::report(std::map<std::string, uint64_t>& stats) const {
  uint64_t& retired = stats["hixl_retired_nbytes"];
  for (const auto& [device, buffers] : opened_) retired += buffers ? buffers->retired_nbytes() : 0;
}

void Fabric::stop() {
  reader.stop();
  {
    Monitor::Lock lock(runtime.monitor);
    // On a thread of ours, since an instance leaves its thread in its own context.
    control.offload([this] { instances_.clear(), buffers_.clear(); });
  }
  control.stop();
}

}  // namespace kvflow::hixl
