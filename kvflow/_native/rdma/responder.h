// What a source does for a peer that reads it: queue pairs, keys, and packing. Its NIC does the rest.
#pragma once

#include "core/claim.h"
#include "rdma/staging.h"

namespace kvflow {

class Responder : public std::enable_shared_from_this<Responder>, Counted {
 public:
  Responder(Fabric& fabric, Link& link)
      : fabric_(fabric), link_(&link), staging_(link.runtime().shared<Staging>(fabric)) {}

  void connect(uint64_t id, Reader& body);
  void give_keys(uint64_t id, Reader& body);
  void pack(uint64_t id, Reader& body);
  void close();

 private:
  struct Packing {
    std::shared_ptr<Claim> claim;
    std::shared_ptr<Send> send;
    uint64_t offset, nbytes;
  };

  void admit_packings();
  void fill(const Packing& packing, std::shared_ptr<Pinned> buffer);
  void answer(uint64_t id, const Status& status, const Buffer& payload);

  Fabric& fabric_;
  Link* link_;  // Null once it has ended.
  std::shared_ptr<Staging> staging_;
  std::unordered_map<uint32_t, std::shared_ptr<QueuePair>> queue_pairs_;  // By the reader's NIC.
  std::deque<Packing> packings_;
  int buffers_ = 0;
};

}  // namespace kvflow
