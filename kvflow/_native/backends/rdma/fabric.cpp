#include "backends/rdma/fabric.h"

namespace kvflow {

Fabric::Fabric(Runtime& runtime, Grants& grants, std::vector<std::unique_ptr<Nic>> nics)
    : runtime(runtime), grants(grants), nics_(std::move(nics)) {
  counters.nbytes_by_nic.resize(nics_.size());
  for (const Chores kind : {kRegistering, kConnecting, kStopping}) {
    threads_[kind] = std::make_unique<Workers>(runtime.monitor, kind == kConnecting ? 2 : 1, "kvflow-verbs");
  }
  Monitor::Lock lock(runtime.monitor);
  for (size_t i = 0; i < nics_.size(); ++i) {
    runtime.reactor.poller().watch(nics_[i]->channel->fd, EPOLLIN, [this, i] { take_wake_ups(*nics_[i]); });
    runtime.reactor.poller().watch(nics_[i]->context->async_fd, EPOLLIN, [this, i] { take_news(i); });
  }
}

void Fabric::stop() {
  for (auto& threads : threads_) threads.reset();
  nics_.clear();
}

void Fabric::report(std::map<std::string, uint64_t>& stats) const {
  stats["rdma_requests"] = counters.requests;
  stats["rdma_doorbells"] = counters.doorbells;
  stats["rdma_completions"] = counters.completions;
  stats["rdma_cold_starts"] = counters.cold_starts;
  stats["rdma_most_slots"] = counters.most_slots;
  stats["rdma_connections"] = counters.connections;
  stats["rdma_registrations"] = counters.registrations;
  for (size_t i = 0; i < nics_.size(); ++i) {
    stats["rdma_depth " + nics_[i]->name] = nics_[i]->depth;
    stats["rdma_nbytes " + nics_[i]->name] = counters.nbytes_by_nic[i];
  }
}

void Fabric::offload(Chores kind, std::function<void()> work, std::function<void(const Status&)> done) {
  threads_[kind]->run([&monitor = runtime.monitor, pending = PendingWork(runtime.monitor),
                       work = std::move(work), done = std::move(done)] {
    Status status;
    {
      Monitor::Unlock unlock(monitor);
      status = attempt(work);
    }
    if (done) done(status);
  });
}

void Fabric::granted(uint64_t memory) {
  if (ahead_ && grants.find(memory)->memory().device.on_host()) pin(memory, [](auto, auto&) {});
}

void Fabric::pin_ahead() {
  if (std::exchange(ahead_, true)) return;
  for (const uint64_t memory : grants.memories()) granted(memory);
}

void Fabric::pin(uint64_t memory, Pinning pinned) {
  std::shared_ptr<Grant> grant;
  if (const Status gone = attempt([&] { grant = grants.find(memory); }); !gone.ok())
    return pinned(nullptr, gone);
  Entry& entry = pins_[memory];
  if (entry.ready) return pinned(entry.pinned, {});
  entry.waiting.push_back(std::move(pinned));
  if (entry.pinned) return;
  ++counters.registrations;
  entry.pinned = make<Pinned>();
  entry.pinned->hold.take(grant, [this, memory](const Status& why) { settle(memory, why); });
  offload(
      kRegistering,
      [this, pinned = entry.pinned, whole = grant->descriptor().memory] {
        pinned->open(whole->tensors, nics_);
      },
      [this, memory](const Status& status) { settle(memory, status); });
}

void Fabric::settle(uint64_t memory, const Status& status) {
  const auto found = pins_.find(memory);
  if (found == pins_.end()) return;
  const auto waiting = std::exchange(found->second.waiting, {});
  const auto pinned = status.ok() ? found->second.pinned : nullptr;
  found->second.ready = true;
  // A failure is not remembered, since other memory may be let go before the next try.
  if (!status.ok()) pins_.erase(found);
  for (const Pinning& callback : waiting) callback(pinned, status);
}

void Fabric::take_wake_ups(const Nic& nic) {
  const auto& lib = verbs::library();
  verbs::Cq* queue;
  // One for each turn: the descriptor stays readable, and other links get theirs.
  if (void* tag; lib.ibv_get_cq_event(nic.channel.get(), &queue, &tag) == 0) {
    lib.ibv_ack_cq_events(queue, 1);
    const auto found = on_completion.find(reinterpret_cast<uint64_t>(tag));
    if (found != on_completion.end()) std::function(found->second)();
  } else if (errno != EAGAIN) {
    runtime.reactor.poller().forget(nic.channel->fd);
  }
}

void Fabric::take_news(size_t nic) {
  const auto& lib = verbs::library();
  verbs::Context* const context = nics_[nic]->context.get();
  verbs::AsyncEvent event;
  if (lib.ibv_get_async_event(context, &event)) {
    // A device that was removed leaves its descriptors readable for ever.
    if (errno != EAGAIN) runtime.reactor.poller().forget(context->async_fd);
    return;
  }
  lib.ibv_ack_async_event(&event);
  const bool up = event.event_type == verbs::kPortUp;
  const bool of_port = (up || event.event_type == verbs::kPortDown) && event.port_num == nics_[nic]->port;
  if (event.event_type == verbs::kDeviceFatal) nics_[nic]->dead = true;
  if (!of_port && event.event_type != verbs::kDeviceFatal) return;
  for (const auto& [listener, tell] : decltype(on_port_news)(on_port_news)) {
    if (on_port_news.count(listener)) tell(nic, up);
  }
}

}  // namespace kvflow
