// What a source does for a peer that reads it: queue pairs and keys. Its NIC does the rest.
#pragma once

#include "backends/rdma/calls.h"
#include "backends/rdma/fabric.h"

namespace kvflow {

// The engine's lock guards all of it.
class Responder : public std::enable_shared_from_this<Responder>, Counted {
 public:
  Responder(Fabric& fabric, Link& link) : fabric_(fabric), link_(&link) {}

  void connect(uint64_t id, Reader& body);
  void disconnect(uint64_t id, Reader& body);
  void send_keys(uint64_t id, Reader& body);
  void close();

 private:
  PortAddress wanted_address(size_t nic, Reader& body) const;
  void vacate(uint32_t slot);
  void answer(uint64_t id, const Status& status, const Buffer& payload);

  Fabric& fabric_;
  Link* link_;  // Null once it has ended.
  std::unordered_map<uint32_t, std::shared_ptr<QueuePair>>
      queue_pairs_;  // By the slot that the reader named.
};

}  // namespace kvflow
