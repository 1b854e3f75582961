// Memory that is registered with every NIC. Peers may read it, and never write to it.
#pragma once

#include "backends/rdma/keys.h"
#include "backends/rdma/nic.h"
#include "core/grant.h"

namespace kvflow {

class MemoryRegion : Counted {
 public:
  // These two may block.
  void open(const std::vector<Tensor>& tensors, const std::vector<std::unique_ptr<Nic>>& nics);
  void close() { registrations_.clear(); }

  Keys local, remote;
  Hold hold;  // Keeps the memory alive until it has been closed.

 private:
  void add(const Nic& nic, Keys::Range range);

  std::vector<Owned<verbs::Mr>> registrations_;
};

}  // namespace kvflow
