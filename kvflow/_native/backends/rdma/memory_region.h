// Memory that is registered with every NIC. Peers may read it, and never write to it.
#pragma once

#include "backends/rdma/keys.h"
#include "backends/rdma/nic.h"
#include "core/grant.h"

namespace kvflow {

// It does not change between `open` and `close`, so any thread may read its keys.
class MemoryRegion : Counted {
 public:
  // These two may block, and are called without the engine's lock.
  void open(const std::vector<Tensor>& tensors, const std::vector<std::unique_ptr<Nic>>& nics);
  void close() { registrations_.clear(); }

  Keys local, remote;
  Hold hold;  // Keeps the memory alive until it has been closed.

 private:
  void add(const Nic& nic, Keys::Range range);

  std::vector<Owned<verbs::Mr>> registrations_;
};

}  // namespace kvflow
