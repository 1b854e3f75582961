#include "backends/rdma/ports.h"

#include "backends/rdma/backoff.h"
#include "backends/rdma/fabric.h"

namespace kvflow {

Ports::Ports(Fabric& fabric) : fabric_(fabric) {
  query();
  for (size_t nic = 0; nic < found_.size(); ++nic) {
    if (!found_[nic].own.empty()) in_use_.insert(nic);
  }
  publish();
}

void Ports::refresh(std::function<void()> done) {
  waiting_.push_back(std::move(done));
  start_refresh();
}

void Ports::start_refresh() {
  if (stopped_ || waiting_.empty() || !refreshing_for_.empty()) return;
  refreshing_for_.swap(waiting_);
  fabric_.offload(
      Fabric::kOpening, [this] { query(); },
      [this](const Status& status) { status.ok() ? register_next_port() : finish_refresh(); });
}

void Ports::query() {
  found_.clear();
  for (const auto& nic : fabric_.nics()) found_.push_back(query_port_state(*nic));
  borrow_if_need_be();
}

// A container that was given devices but no interface on them can only use its host's addresses.
void Ports::borrow_if_need_be() {
  for (const PortState& state : found_) has_had_own_ |= !state.own.empty();
  if (has_had_own_) return;
  for (PortState& state : found_) state.own = state.borrowed;
}

void Ports::register_next_port() {
  if (stopped_) return;
  for (size_t nic = 0; nic < found_.size(); ++nic) {
    if (found_[nic].own.empty() || in_use_.count(nic)) continue;
    if (const auto refusal = refusals_.find(nic);
        refusal != refusals_.end() && now() < refusal->second.retry_at) {
      found_[nic] = {{}, {}, refusal->second.why};
      continue;
    }
    return fabric_.register_all_with(nic, [this, nic](const Status& status) {
      status.ok() ? void(in_use_.insert(nic)) : keep_out(nic, status);
      register_next_port();
    });
  }
  publish();
  finish_refresh();
}

void Ports::keep_out(size_t nic, const Status& why) {
  if (!refusals_.count(nic)) {
    const std::string text =
        "RDMA port " + fabric_.nics()[nic]->name + " is up, but stays unused: " + why.text;
    fabric_.runtime.events.post(Event::Kind::kWarned, 0, 0, {}, {Code::kDevice, text});
  }
  const Seconds backoff = next_backoff(refusals_[nic].backoff);
  refusals_[nic] = {why.text, backoff, now() + backoff};
  found_[nic] = {{}, {}, why.text};
}

void Ports::publish() {
  const AddressBook before = std::exchange(addresses_, {});
  faults_.clear();
  for (const PortState& state : found_) {
    addresses_.ports.push_back(state.own);
    faults_.push_back(state.fault);
  }
  if (addresses_.ports == before.ports) return;
  for (const auto& [listener, changed] : decltype(on_change)(on_change)) {
    if (on_change.count(listener)) changed();
  }
}

void Ports::finish_refresh() {
  for (const auto& done : std::exchange(refreshing_for_, {})) done();
  start_refresh();
}

}  // namespace kvflow
