#include "backends/hixl/fabric.h"

namespace kvflow::hixl {

Fabric::Fabric(const Backend::Context& context)
    : runtime(context.runtime),
      devices(context.devices),
      opener(runtime.monitor, 3, "kvflow-hixl"),
      closer(runtime.monitor, 1, "kvflow-hixl"),
      reader(runtime.monitor, 1, "kvflow-hixl"),
      grants_(context.grants) {}

Buffers& Fabric::allocated(Device device, uint64_t nbytes) {
  auto& buffers = buffers_[device];
  if (!buffers) buffers = std::make_unique<Buffers>(runtime, grants_, device, nbytes);
  return *buffers;
}

void Fabric::make(std::function<void()> work, std::function<void(const Status&)> done) {
  ++being_made_;
  opener.offload(
      [this, work = std::move(work)] {
        std::lock_guard lock(making_);
        work();
      },
      [this, done = std::move(done)](const Status& status) {
        done(status);
        --being_made_;
        finish_if_idle();
      });
}

void Fabric::prepare(Device device) {
  if (!prepared_.insert(device).second) return;
  // If this fails, `open` tries again, and has a link to tell.
  make([this, device, nbytes = devices.staging_nbytes()] { allocated(device, nbytes); },
       [](const Status&) {});
}

void Fabric::open(Device device, const std::string& host, Opened done) {
  const Place place{device, host};
  if (const auto known = started_.find(place); known != started_.end())
    return runtime.monitor.defer([done = std::move(done), instance = known->second] { done(instance, {}); });
  const auto made = std::make_shared<Instance*>();
  make(
      [this, place, made, nbytes = devices.staging_nbytes()] {
        auto& instance = instances_[place];
        if (!instance) instance = std::make_unique<Instance>(allocated(place.first, nbytes), place.second);
        *made = instance.get();
      },
      [this, place, made, done = std::move(done)](const Status& status) {
        if (*made) started_[place] = *made, in_use_[place.first] = &(*made)->buffers;
        done(*made, status);
      });
}

Buffers& Fabric::buffers(Device device) const {
  const auto found = in_use_.find(device);
  if (found == in_use_.end()) throw malformed("a request for a device that HIXL has not opened");
  return *found->second;
}

void Fabric::take_turn(Instance& instance, const std::string& peer, std::function<void()> connect) {
  const auto [turn, is_free] = turns_.try_emplace({&instance, peer});
  if (is_free) return connect();
  turn->second.push_back(std::move(connect));
}

void Fabric::end_turn(Instance& instance, const std::string& peer) {
  auto& waiting = turns_.at({&instance, peer});
  if (waiting.empty()) {
    turns_.erase({&instance, peer});
    return finish_if_idle();
  }
  runtime.monitor.defer(std::move(waiting.front()));
  waiting.pop_front();
}

void Fabric::wind_down(std::function<void()> done) {
  wound_down_ = std::move(done);
  finish_if_idle();
}

void Fabric::finish_if_idle() {
  if (!wound_down_ || !turns_.empty() || being_made_ > 0) return;
  started_.clear();
  make([this] { instances_.clear(); },
       [done = std::exchange(wound_down_, nullptr)](const Status&) { done(); });
}

void Fabric::report(std::map<std::string, uint64_t>& stats) const {
  uint64_t& retired = stats["hixl_retired_nbytes"];
  for (const auto& [device, buffers] : in_use_) retired += buffers->retired_nbytes();
}

void Fabric::stop() {
  reader.stop();
  closer.stop();
  {
    Monitor::Lock lock(runtime.monitor);
    // On a thread of ours, since an instance changes its thread's context.
    opener.offload([this] { instances_.clear(), buffers_.clear(); });
  }
  opener.stop();
}

}  // namespace kvflow::hixl
