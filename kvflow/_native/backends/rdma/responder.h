// What a source does for a peer that reads it: queue pairs and keys. Its NIC does the rest.
#pragma once

#include "backends/rdma/fabric.h"
#include "core/link.h"

namespace kvflow {

constexpr BackendCall kConnectCall{"rdma", 0}, kKeysCall{"rdma", 1};

// The engine's lock guards all of it.
class Responder : public std::enable_shared_from_this<Responder>, Counted {
 public:
  Responder(Fabric& fabric, Link& link) : fabric_(fabric), link_(&link) {}

  void connect(uint64_t id, Reader& body);
  void send_keys(uint64_t id, Reader& body);
  void close();

 private:
  void answer(uint64_t id, const Status& status, const Buffer& payload);

  Fabric& fabric_;
  Link* link_;                                                            // Null once it has ended.
  std::unordered_map<uint32_t, std::shared_ptr<QueuePair>> queue_pairs_;  // By the reader's NIC.
};

}  // namespace kvflow
