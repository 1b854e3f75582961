#include "backends/rdma/rails.h"

#include "backends/rdma/responder.h"

namespace kvflow {
namespace {

// A dial that fails can take a second, and linking waits for the first round.
constexpr size_t kDialsPerRound = 2;
constexpr int kBreaksBeforeBackoff = 2;
constexpr Seconds kFirstBackoff = 1, kMaxBackoff = 60;

}  // namespace

Rails::Rails(Fabric& fabric, Link& link, std::vector<PortAddress> theirs, std::function<void()> changed)
    : fabric_(fabric), link_(&link), theirs_(std::move(theirs)), changed_(std::move(changed)) {
  for (size_t nic = 0; nic < fabric.nics().size(); ++nic) {
    const auto affinity = [&](size_t other) {
      return fabric.nics()[nic]->initial_address.affinity(theirs_[other]);
    };
    Rail rail;
    rail.nic = nic;
    // Among equals, each NIC starts with the peer's of the same number.
    for (size_t i = 0; i < theirs_.size(); ++i) {
      if (const size_t other = (nic + i) % theirs_.size(); affinity(other) >= 0)
        rail.candidates.push_back(other);
    }
    std::stable_sort(rail.candidates.begin(), rail.candidates.end(),
                     [&](size_t a, size_t b) { return affinity(a) > affinity(b); });
    if (!rail.candidates.empty()) rails_.push_back(std::move(rail));
  }
}

void Rails::open() {
  fabric_.on_port_up[this] = [this](size_t nic) { port_came_up(nic); };
  retry(true);
}

void Rails::close() {
  link_ = nullptr;
  fabric_.on_port_up.erase(this);
  for (Rail& rail : rails_) {
    if (const auto send_queue = std::move(rail.send_queue)) send_queue->close();
    rail.up = rail.dialing = rail.expected = false;
  }
}

void Rails::retry(bool all) {
  for (Rail& rail : rails_) {
    if (link_ && !rail.up && !rail.dialing && (all || rail.retry_at <= now())) dial(rail);
  }
}

const Rails::Rail* Rails::best(int dst_node, int src_node) const {
  const auto cost = [&](const Rail& rail) {
    const int node = fabric_.nics()[rail.nic]->initial_address.numa_node;
    return std::pair(numa_distance(node, dst_node, theirs_[rail.their_nic].numa_node, src_node),
                     rail.send_queue->load());
  };
  const Rail* best = nullptr;
  for (const Rail& rail : rails_) {
    if (rail.up && (!best || cost(rail) < cost(*best))) best = &rail;
  }
  return best;
}

void Rails::slice_landed(size_t nic) {
  for (Rail& rail : rails_) {
    if (rail.nic == nic) rail.backoff = rail.breaks = 0;
  }
}

bool Rails::any(bool Rail::* state) const {
  return std::any_of(rails_.begin(), rails_.end(), [&](const Rail& rail) { return rail.*state; });
}

std::function<void(const Status&)> Rails::then(Rail& rail, std::function<void()> next) {
  return [self = shared_from_this(), &rail, next = std::move(next)](const Status& status) {
    if (self->link_) status.ok() ? next() : self->dial_failed(rail, status.text);
  };
}

void Rails::dial(Rail& rail) {
  rail.dialing = true;
  // Each round tries the likeliest of the peer's NICs, and then one of the others in rotation.
  const size_t others = rail.candidates.size() - 1;
  rail.their_nic = rail.candidates[rail.failed_dials % kDialsPerRound && others
                                       ? 1 + rail.failed_dials / kDialsPerRound % others
                                       : 0];
  const auto queue_pair = fabric_.make<QueuePair>(*fabric_.nics()[rail.nic], QueuePair::Role::kReader);
  fabric_.offload(
      Fabric::kConnecting, [queue_pair] { queue_pair->open(); },
      then(rail, [this, &rail, queue_pair] { send_conn_info(rail, queue_pair); }));
}

void Rails::send_conn_info(Rail& rail, std::shared_ptr<QueuePair> queue_pair) {
  Buffer request;
  request.put(static_cast<uint32_t>(rail.nic))
      .put(static_cast<uint32_t>(rail.their_nic))
      .put(queue_pair->conn_info());
  link_->ask(kConnectCall, request.view(),
             [self = shared_from_this(), &rail, queue_pair](const Status& status, Reader& reply) {
               if (!status.ok()) return self->dial_failed(rail, "at the peer, " + status.text);
               self->fabric_.offload(
                   Fabric::kConnecting,
                   [queue_pair, theirs = reply.get<QueuePair::ConnInfo>()] { queue_pair->connect(theirs); },
                   self->then(rail, [self, &rail, queue_pair] { self->probe(rail, queue_pair); }));
             });
}

void Rails::probe(Rail& rail, std::shared_ptr<QueuePair> queue_pair) {
  // Connecting sends no packet, so an empty READ checks that the path works.
  const auto send_queue = rail.send_queue = std::make_shared<SendQueue>(
      fabric_, fabric_.progress_thread(rail.nic), std::move(queue_pair),
      [this, &rail](const std::string& why, bool path_failed) { connection_broke(rail, why, path_failed); });
  send_queue->open();
  const auto read = std::make_shared<Read>();
  read->done = [self = shared_from_this(), &rail, probed = std::weak_ptr(send_queue)](Read::Result) {
    if (!rail.send_queue || rail.send_queue != probed.lock()) return;
    ++self->fabric_.counters.connections;
    rail.up = rail.expected = true;
    rail.dialing = false;
    rail.failed_dials = 0;
    if (rail.breaks == 0) rail.backoff = 0;
    self->changed_();
  };
  send_queue->start(read);
}

void Rails::dial_failed(Rail& rail, const std::string& why) {
  rail.failed_dials += rail.candidates.size() == 1 ? kDialsPerRound : 1;
  rail.failed_dials % kDialsPerRound ? dial(rail) : back_off(rail, why);
}

void Rails::back_off(Rail& rail, const std::string& why) {
  last_fault_ = why;
  rail.dialing = rail.expected = false;
  rail.backoff = std::clamp(2 * rail.backoff, kFirstBackoff, kMaxBackoff);
  rail.retry_at = now() + rail.backoff;
  changed_();
}

void Rails::connection_broke(Rail& rail, const std::string& why, bool path_failed) {
  rail.send_queue = nullptr;
  const std::string fault = fabric_.nics()[rail.nic]->name + ": " + why;
  if (!std::exchange(rail.up, false)) return dial_failed(rail, fault);
  // The probe is one small packet, so a path that loses only large ones would pass it for ever.
  if (path_failed && ++rail.breaks >= kBreaksBeforeBackoff)
    return back_off(rail, fault + ", again; compare the MTUs on the path");
  if (path_failed) link_->notice("an RDMA connection broke (" + fault + "), and is being made again");
  dial(rail);
}

void Rails::port_came_up(size_t nic) {
  for (Rail& rail : rails_) {
    if (rail.nic == nic && !rail.up && !rail.dialing) dial(rail);
  }
}

}  // namespace kvflow
