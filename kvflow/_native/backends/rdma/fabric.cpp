#include "backends/rdma/fabric.h"

namespace kvflow {

Fabric::Fabric(Runtime& runtime, Grants& grants, std::vector<std::unique_ptr<Nic>> nics)
    : runtime(runtime), grants(grants), nics_(std::move(nics)) {
  counters.nbytes_by_nic.resize(nics_.size());
  for (const TaskKind kind : {kRegistering, kConnecting, kStopping}) {
    threads_[kind] = std::make_unique<Workers>(runtime.monitor, kind == kConnecting ? 2 : 1, "kvflow-verbs");
  }
  for (size_t i = 0; i < nics_.size(); ++i) {
    progress_threads_.push_back(
        std::make_unique<ProgressThread>(runtime.monitor, *nics_[i], [this, i] { port_came_up(i); }));
  }
}

void Fabric::stop() {
  progress_threads_.clear();
  for (auto& threads : threads_) threads.reset();
  nics_.clear();
}

void Fabric::report(std::map<std::string, uint64_t>& stats) const {
  stats["rdma_connections"] = counters.connections;
  stats["rdma_registrations"] = counters.registrations;
  for (size_t i = 0; i < nics_.size(); ++i) {
    const ProgressThread::Counters& counted = progress_threads_[i]->counters;
    stats["rdma_requests"] += counted.requests;
    stats["rdma_doorbells"] += counted.doorbells;
    stats["rdma_completions"] += counted.completions;
    stats["rdma_cold_starts"] += counted.cold_starts;
    stats["rdma_most_slots"] = std::max<uint64_t>(stats["rdma_most_slots"], counted.max_slots);
    stats["rdma_depth " + nics_[i]->name] = nics_[i]->depth;
    stats["rdma_nbytes " + nics_[i]->name] = counters.nbytes_by_nic[i];
  }
}

void Fabric::granted(uint64_t memory) {
  if (ahead_ && grants.find(memory)->memory().pinnable) register_memory(memory, [](auto, auto&) {});
}

void Fabric::register_ahead() {
  if (std::exchange(ahead_, true)) return;
  for (const uint64_t memory : grants.memories()) granted(memory);
}

void Fabric::register_memory(uint64_t memory, OnRegistered done) {
  std::shared_ptr<Grant> grant;
  if (const Status gone = attempt([&] { grant = grants.find(memory); }); !gone.ok())
    return done(nullptr, gone);
  Entry& entry = regions_[memory];
  if (entry.ready) return done(entry.region, {});
  entry.waiting.push_back(std::move(done));
  if (entry.region) return;
  ++counters.registrations;
  entry.region = make<MemoryRegion>();
  entry.region->hold.take(grant, [this, memory](const Status& why) { finish_registering(memory, why); });
  offload(
      kRegistering,
      [this, region = entry.region, whole = grant->descriptor().memory] {
        region->open(whole->tensors, nics_);
      },
      [this, memory](const Status& status) { finish_registering(memory, status); });
}

void Fabric::finish_registering(uint64_t memory, const Status& status) {
  const auto found = regions_.find(memory);
  if (found == regions_.end()) return;
  const auto waiting = std::exchange(found->second.waiting, {});
  const auto region = status.ok() ? found->second.region : nullptr;
  found->second.ready = true;
  // A failure is not remembered, since the next try may succeed once other memory has been deregistered.
  if (!status.ok()) regions_.erase(found);
  for (const OnRegistered& callback : waiting) callback(region, status);
}

void Fabric::port_came_up(size_t nic) {
  for (const auto& [listener, callback] : decltype(on_port_up)(on_port_up)) {
    if (on_port_up.count(listener)) callback(nic);
  }
}

}  // namespace kvflow
