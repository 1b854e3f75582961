// What the two ends of a link ask of each other. docs/protocol.md has the bodies.
#pragma once

#include <set>

#include "backends/rdma/address.h"
#include "core/link.h"

namespace kvflow {

constexpr BackendCall kConnectCall{"rdma", 0}, kKeysCall{"rdma", 1}, kPortsCall{"rdma", 2},
    kDisconnectCall{"rdma", 3};

// How many queue pairs a source keeps for one reader.
constexpr uint32_t kMaxSlots = 8192;

// The peer, as the rails of one link know it.
struct RdmaPeer {
  Link& link;
  AddressBook addresses;
  std::set<uint32_t> slots{};  // Those in which it keeps a queue pair for us.
};

}  // namespace kvflow
