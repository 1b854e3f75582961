#include "backends/rdma/fabric.h"

namespace kvflow {

namespace {

// On RoCE, connecting blocks for a second if nobody has the peer's address, as on each wrong rail of a
// search.
int thread_count(Fabric::TaskKind kind, size_t nics) {
  return kind == Fabric::kConnecting ? static_cast<int>(std::min<size_t>(4 * nics, 32)) : 1;
}

}  // namespace

Fabric::Fabric(Runtime& runtime, Grants& grants, Nics nics)
    : runtime(runtime), grants(grants), nics_(std::move(nics)) {
  counters.by_nic.resize(nics_.size());
  try {
    start_threads();
  } catch (...) {
    stop();
    throw;
  }
}

void Fabric::start_threads() {
  for (const TaskKind kind : {kRegistering, kOpening, kConnecting, kStopping}) {
    threads_[kind] =
        std::make_unique<Workers>(runtime.monitor, thread_count(kind, nics_.size()), "kvflow-verbs");
  }
  for (const auto& nic : nics_) {
    progress_threads_.push_back(
        std::make_unique<ProgressThread>(runtime.monitor, *nic, [this] { ports_.refresh([] {}); }));
  }
}

void Fabric::stop() {
  {
    Monitor::Lock lock(runtime.monitor);
    ports_.stop();
  }
  progress_threads_.clear();
  for (auto& threads : threads_) threads.reset();
  nics_.clear();
}

void Fabric::report(std::map<std::string, uint64_t>& stats) const {
  stats["rdma_connections"] = counters.connections;
  stats["rdma_registrations"] = counters.registrations;
  stats["rdma_key_fetches"] = counters.key_fetches;
  stats["rdma_detours"] = counters.detours;
  for (size_t i = 0; i < nics_.size(); ++i) {
    const ProgressThread::Counters& counted = progress_threads_[i]->counters;
    stats["rdma_requests"] += counted.requests;
    stats["rdma_doorbells"] += counted.doorbells;
    stats["rdma_completions"] += counted.completions;
    stats["rdma_cold_starts"] += counted.cold_starts;
    stats["rdma_most_slots"] = std::max<uint64_t>(stats["rdma_most_slots"], counted.max_slots);
    stats["rdma_depth " + nics_[i]->name] = nics_[i]->depth;
    stats["rdma_nbytes " + nics_[i]->name] = counters.by_nic[i].nbytes;
    stats["rdma_queue_pairs " + nics_[i]->name] = counters.by_nic[i].queue_pairs;
    stats["rdma_addresses " + nics_[i]->name] = ports_.addresses().ports[i].size();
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
        region->open(whole->tensors, nics_, registering_with_);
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

void Fabric::register_all_with(size_t nic, std::function<void(const Status&)> done) {
  // Those that are still being opened are ahead of this in the one thread's queue.
  std::vector<std::shared_ptr<MemoryRegion>> regions;
  for (const auto& [memory, entry] : regions_) regions.push_back(entry.region);
  offload(
      kRegistering,
      [this, nic, regions] {
        const Status status = attempt([&] {
          for (const auto& region : regions) region->add(*nics_[nic], nic);
        });
        if (status.ok()) return void(registering_with_.insert(nic));
        for (const auto& region : regions) region->remove(nic);
        throw Failure(status);
      },
      std::move(done));
}

}  // namespace kvflow
