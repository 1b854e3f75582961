#include "backends/rdma/responder.h"

namespace kvflow {

void Responder::connect(uint64_t id, Reader& body) {
  const auto slot = body.get<uint32_t>(), nic = body.get<uint32_t>();
  const auto theirs = body.get<QueuePair::ConnInfo>();
  if (nic >= fabric_.nics().size()) throw malformed("a NIC that is not there");
  if (slot >= kMaxSlots) throw Failure(Code::kCapacity, "the link has too many queue pairs");
  vacate(slot);
  const auto queue_pair =
      fabric_.make<QueuePair>(*fabric_.nics()[nic], QueuePair::Role::kSource, wanted_address(nic, body));
  queue_pairs_[slot] = queue_pair;
  fabric_.offload(
      Fabric::kConnecting,
      [queue_pair, theirs] {
        queue_pair->open();
        queue_pair->connect(theirs);
      },
      [self = shared_from_this(), id, queue_pair](const Status& status) {
        Buffer reply;
        self->answer(id, status, reply.put(queue_pair->conn_info()));
      });
}

PortAddress Responder::wanted_address(size_t nic, Reader& body) const {
  const Addresses& addresses = fabric_.ports().addresses().ports[nic];
  if (addresses.empty()) throw Failure(Code::kDevice, fabric_.ports().fault(nic));
  const auto found = std::find(addresses.begin(), addresses.end(), body.get<PortAddress>());
  if (found == addresses.end()) throw address_changed(*fabric_.nics()[nic]);
  return *found;
}

void Responder::disconnect(uint64_t id, Reader& body) {
  vacate(body.get<uint32_t>());
  answer(id, {}, {});
}

void Responder::vacate(uint32_t slot) {
  if (const auto taken = queue_pairs_.extract(slot)) taken.mapped()->abandon();
}

void Responder::send_keys(uint64_t id, Reader& body) {
  const auto grant = fabric_.grants.find(body.get<uint64_t>());
  if (!grant->memory().device.on_host()) throw malformed("a request for the keys of device memory");
  fabric_.register_memory(
      grant->memory().id,
      [self = shared_from_this(), id](std::shared_ptr<MemoryRegion> region, const Status& status) {
        Buffer reply;
        if (region) region->encode_remote_keys(reply);
        self->answer(id, status, reply);
      });
}

void Responder::answer(uint64_t id, const Status& status, const Buffer& payload) {
  if (link_) link_->answer(id, status, payload.view());
}

void Responder::close() {
  link_ = nullptr;
  while (!queue_pairs_.empty()) vacate(queue_pairs_.begin()->first);
}

}  // namespace kvflow
