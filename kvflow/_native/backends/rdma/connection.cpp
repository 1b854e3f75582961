#include "backends/rdma/connection.h"

namespace kvflow {
namespace {

// The retry timeout may be far longer, by the user's choice or the card's, and linking waits for a probe.
constexpr Seconds kProbeTimeout = 2;

uint32_t take_free_slot(std::set<uint32_t>& taken) {
  uint32_t slot = 0;
  while (!taken.insert(slot).second) ++slot;
  return slot;
}

}  // namespace

RdmaConnection::RdmaConnection(Fabric& fabric, RdmaPeer& peer, Owner& owner, size_t nic, const Path& path)
    : path(path),
      fabric_(fabric),
      peer_(peer),
      owner_(&owner),
      nic_(nic),
      probe_timeout_(fabric.runtime.reactor) {}

void RdmaConnection::dial() {
  queue_pair_ = fabric_.make<QueuePair>(*fabric_.nics()[nic_], QueuePair::Role::kReader, path.own);
  fabric_.offload(
      Fabric::kOpening, [queue_pair = queue_pair_] { queue_pair->open(); }, then(&RdmaConnection::ask_peer));
}

void RdmaConnection::close() {
  owner_ = nullptr;
  probe_timeout_.clear();
  if (up_) --fabric_.counters.by_nic[nic_].queue_pairs;
  if (const auto queue_pair = std::move(queue_pair_)) queue_pair->abandon();
  if (const auto send_queue = std::move(send_queue_)) send_queue->close();
  if (!slot_) return;
  peer_.slots.erase(*slot_);
  peer_.link.ask(kDisconnectCall, Buffer().put(*slot_).view(), [](auto&, auto&) {});
}

std::function<void(const Status&)> RdmaConnection::then(void (RdmaConnection::*next)()) {
  return [this, keep = shared_from_this(), next](const Status& status) {
    if (owner_) status.ok() ? (this->*next)() : owner_->dial_failed(*this, status.text);
  };
}

void RdmaConnection::ask_peer() {
  owner_->opened();
  slot_ = take_free_slot(peer_.slots);
  Buffer request;
  request.put(*slot_)
      .put(static_cast<uint32_t>(path.their_nic))
      .put(queue_pair_->conn_info())
      .put(path.theirs);
  peer_.link.ask(kConnectCall, request.view(),
                 [this, keep = shared_from_this()](const Status& status, Reader& reply) {
                   if (!owner_) return;
                   status.ok() ? connect(reply.get<QueuePair::ConnInfo>())
                               : owner_->dial_failed(*this, "at the peer, " + status.text);
                 });
}

void RdmaConnection::connect(const QueuePair::ConnInfo& theirs) {
  fabric_.offload(
      Fabric::kConnecting, [queue_pair = queue_pair_, theirs] { queue_pair->connect(theirs); },
      then(&RdmaConnection::probe));
}

// Connecting sends no packet, so an empty READ checks that the path works.
void RdmaConnection::probe() {
  send_queue_ = std::make_shared<SendQueue>(
      fabric_, fabric_.progress_thread(nic_), std::move(queue_pair_),
      [this](const std::string& why, bool path_failed) {
        const auto keep = shared_from_this();
        const std::string fault = fabric_.nics()[nic_]->name + ": " + why;
        up_ ? owner_->broke(*this, fault, path_failed) : owner_->dial_failed(*this, fault);
      });
  send_queue_->open();
  const auto read = std::make_shared<Read>();
  // If it fails, the queue has broken first, and the owner has closed this.
  read->done = [this, keep = shared_from_this()](Read::Result) {
    if (!owner_) return;
    probe_timeout_.clear();
    up_ = true;
    ++fabric_.counters.connections;
    ++fabric_.counters.by_nic[nic_].queue_pairs;
    owner_->connected(*this);
  };
  send_queue_->start(read);
  probe_timeout_.set(now() + kProbeTimeout, [this] { send_queue_->time_out(); });
}

}  // namespace kvflow
