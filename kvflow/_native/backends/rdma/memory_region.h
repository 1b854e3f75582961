// Memory that is registered with the NICs. Peers may read it, and never write to it.
#pragma once

#include <mutex>
#include <set>

#include "backends/rdma/keys.h"
#include "backends/rdma/nic.h"
#include "core/grant.h"

namespace kvflow {

class MemoryRegion : Counted {
 public:
  // These four may block. One thread calls them all, without the engine's lock.
  void open(const std::vector<Tensor>& tensors, const Nics& nics, const std::set<size_t>& numbers);
  void add(const Nic& nic, size_t number);
  void remove(size_t number) { registrations_.erase(number); }
  void close() { registrations_.clear(); }

  void encode_remote_keys(Buffer& out) const;

  // A NIC's keys are set before any connection uses that NIC, so any thread may read them.
  Keys local;
  Hold hold;  // Keeps the memory alive until it has been closed.

 private:
  std::map<size_t, std::vector<Owned<verbs::Mr>>> registrations_;  // By NIC.
  mutable std::mutex mutex_;  // Guards `remote_`, which is sent whole, also while a NIC is being added.
  Keys remote_;
};

}  // namespace kvflow
