// Builds a link's stream and movers from what the handshake agreed.
#pragma once

#include "backends/local/local_peer.h"
#include "backends/rdma/fabric.h"
#include "device/npus.h"
#include "engine/core.h"

namespace kvflow {

// An engine's NICs, from when `open` has succeeded until its core stops.
class Nics {
 public:
  Event open(Core& core, RdmaOptions options);

  // What a peer passes to `wire_link`.
  std::string card() const;
  Fabric& fabric() const { return **fabric_; }

 private:
  std::shared_ptr<Fabric*> fabric_ = std::make_shared<Fabric*>();
};

// An engine's NPUs, from the first `use` until its core stops.
class Devices {
 public:
  void use(Core& core, int device, uint64_t staging_nbytes, Seconds patience);
  // Ends once no peer has any of this engine's device memory open.
  Event recall(Core& core, Seconds timeout);

 private:
  Npus* npus_ = nullptr;
};

// The descriptors are duplicated, so the caller closes its own. `neighbour` is null unless `local` was
// agreed, and `nics` unless `rdma` was.
uint64_t wire_link(Core& core, Link::Terms terms, int control, const std::vector<int>& lanes,
                   LocalPeer* neighbour, const Nics* nics = nullptr, const std::string& their_nics = {});

}  // namespace kvflow
