#include "backends/rdma/responder.h"

namespace kvflow {
namespace {

constexpr uint32_t kMaxNics = 256;

}  // namespace

void Responder::connect(uint64_t id, Reader& body) {
  const auto their_nic = body.get<uint32_t>(), nic = body.get<uint32_t>();
  const auto theirs = body.get<QueuePair::ConnInfo>();
  if (their_nic >= kMaxNics || nic >= fabric_.nics().size()) throw malformed("a NIC that is not there");
  const auto queue_pair = queue_pairs_[their_nic] =
      fabric_.make<QueuePair>(*fabric_.nics()[nic], QueuePair::Role::kSource);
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

void Responder::send_keys(uint64_t id, Reader& body) {
  const auto grant = fabric_.grants.find(body.get<uint64_t>());
  if (!grant->memory().device.on_host()) throw malformed("a request for the keys of device memory");
  fabric_.register_memory(
      grant->memory().id,
      [self = shared_from_this(), id](std::shared_ptr<MemoryRegion> region, const Status& status) {
        Buffer reply;
        if (region) region->remote.encode(reply);
        self->answer(id, status, reply);
      });
}

void Responder::answer(uint64_t id, const Status& status, const Buffer& payload) {
  if (link_) link_->answer(id, status, payload.view());
}

void Responder::close() {
  link_ = nullptr;
  queue_pairs_.clear();
}

}  // namespace kvflow
