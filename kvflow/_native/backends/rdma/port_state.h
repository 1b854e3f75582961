// Reads a port's addresses from its tables of GIDs and partition keys. All of it may block.
#pragma once

#include "backends/rdma/address.h"
#include "backends/rdma/nic.h"

namespace kvflow {

struct PortState {
  Addresses own;
  Addresses borrowed;  // RoCE addresses of other network namespaces.
  std::string fault;   // What to say if it has no address to use.
};

PortState query_port_state(const Nic& nic);

inline Failure address_changed(const Nic& nic) {
  return Failure(Code::kDevice, "the address of port " + nic.name + " has changed");
}

// The address with the port's present MTU. Throws if the port is down or no longer has it: the kernel gives a
// removed GID's index to the next one, which may be another container's.
PortAddress confirm_address(const Nic& nic, PortAddress address);

// Where the address's partition key now lies in the port's table. Throws if it is gone.
uint16_t find_pkey_index(const Nic& nic, const PortAddress& address);

}  // namespace kvflow
