// The addresses of ports, as peers are told them, and which of them may reach each other.
#pragma once

#include "backends/rdma/verbs.h"
#include "core/wire.h"

namespace kvflow {

// The bit of a partition key that does not name the partition.
constexpr uint16_t kFullMember = 0x8000;

// One way to reach a port: a GID, in a partition. It travels as it lies in memory.
struct PortAddress {
  verbs::Gid gid{};
  int32_t numa_node = -1;
  uint16_t lid = 0;
  uint8_t gid_index = 0, mtu = 0;
  uint8_t ethernet = 0;
  uint8_t routed = 0;  // Its packets always need a global header.
  uint8_t reads_in = 0;
  uint8_t gid_type = 0;      // An `ibv_gid_type`: 0 for InfiniBand, or else RoCE's version.
  uint16_t pkey = 0;         // InfiniBand's partition key, or 0 if none is stated.
  uint8_t prefix_nbits = 0;  // How much of the GID names its subnet.
  uint8_t padding = 0;

  // Whether both name the same entries of a port's tables.
  bool operator==(const PortAddress& other) const;

  bool is_ipv4() const;
  bool is_link_local() const;
  // The LID by which InfiniBand routers reach it from another subnet, or 0.
  uint16_t floating_lid() const;
  bool shares_subnet(const PortAddress& other) const;
  // How likely two addresses are to reach each other: more is better, and below 0 they cannot.
  int affinity(const PortAddress& other) const;
};

// A port's addresses, best first. One that is down has none.
using Addresses = std::vector<PortAddress>;

// All the addresses of an engine, by port.
struct AddressBook {
  static constexpr size_t kMaxPorts = 256, kMaxAddresses = 8;

  std::vector<Addresses> ports;

  bool has_address() const;
  void encode(Buffer& out) const;
  static AddressBook decode(Reader& in, size_t port_count);
};

}  // namespace kvflow
