#include "backends/rdma/port_state.h"

#include <endian.h>

#include "backends/rdma/interfaces.h"

namespace kvflow {
namespace {

// A queue pair names its GID with one byte.
constexpr int kMaxGids = 256;
// Where a subnet manager puts the GID that holds the port's floating LID.
constexpr int kRoutableGidIndex = 1;
// Unless an interface says otherwise: a /24 of IPv4, and a /64 of IPv6 or InfiniBand.
constexpr uint8_t kIpv4PrefixNbits = 120, kPrefixNbits = 64;

Failure lacks(const Nic& nic, const std::string& what) {
  return Failure(Code::kDevice, "port " + nic.name + " has no " + what);
}

verbs::PortAttr query_active(const Nic& nic) {
  const verbs::PortAttr attr = nic.query_port();
  if (attr.state != verbs::kPortActive) throw Failure(Code::kDevice, "port " + nic.name + " is down");
  return attr;
}

std::optional<verbs::GidEntry> query_gid(const Nic& nic, int index) {
  verbs::GidEntry entry;
  if (nic.lib._ibv_query_gid_ex(nic.context.get(), nic.port, index, &entry, 0, sizeof entry)) return {};
  return entry;
}

// 0 for an empty entry.
uint16_t query_pkey(const Nic& nic, int index) {
  uint16_t pkey = 0;
  if (nic.lib.ibv_query_pkey(nic.context.get(), nic.port, index, &pkey)) return 0;
  return be16toh(pkey) == kFullMember ? 0 : be16toh(pkey);
}

uint8_t mtu_of(const Nic& nic, const verbs::PortAttr& attr) {
  const int wanted =
      nic.options.mtu ? verbs::kMtu256 + __builtin_ctz(nic.options.mtu / 256) : attr.active_mtu;
  return static_cast<uint8_t>(std::min(wanted, attr.active_mtu));
}

PortAddress address_of(const Nic& nic, const verbs::PortAttr& attr, const verbs::GidEntry& entry) {
  PortAddress address;
  address.gid = entry.gid;
  address.gid_index = static_cast<uint8_t>(entry.gid_index);
  address.gid_type = static_cast<uint8_t>(entry.gid_type);
  address.prefix_nbits = address.is_ipv4() ? kIpv4PrefixNbits : kPrefixNbits;
  address.numa_node = nic.numa_node;
  address.lid = attr.lid;
  address.mtu = mtu_of(nic, attr);
  address.ethernet = attr.link_layer == verbs::kEthernet;
  address.routed = address.ethernet || (attr.flags & verbs::kGrhRequired);
  address.reads_in = nic.reads_in;
  return address;
}

// The port's partition keys, those of full membership first.
std::vector<uint16_t> pkeys_of(const Nic& nic, const verbs::PortAttr& attr) {
  const auto fixed = nic.options.pkey_index;
  std::vector<uint16_t> pkeys;
  for (int index = fixed.value_or(0); index < (fixed ? *fixed + 1 : attr.pkey_tbl_len); ++index) {
    if (const uint16_t pkey = query_pkey(nic, index)) pkeys.push_back(pkey);
  }
  if (pkeys.empty()) throw lacks(nic, "partition key" + (fixed ? " " + std::to_string(*fixed) : ""));
  std::stable_partition(pkeys.begin(), pkeys.end(), [](uint16_t pkey) { return pkey & kFullMember; });
  pkeys.resize(std::min(pkeys.size(), AddressBook::kMaxAddresses));
  return pkeys;
}

// One GID, in each partition.
PortState infiniband_state(const Nic& nic, const verbs::PortAttr& attr) {
  const auto routable = query_gid(nic, kRoutableGidIndex);
  const bool floats = routable && address_of(nic, attr, *routable).floating_lid();
  const int index = nic.gid_index().value_or(floats ? kRoutableGidIndex : 0);
  const auto entry = query_gid(nic, index);
  if (!entry) throw lacks(nic, "GID " + std::to_string(index));
  PortState state;
  for (const uint16_t pkey : pkeys_of(nic, attr))
    state.own.emplace_back(address_of(nic, attr, *entry)).pkey = pkey;
  return state;
}

// RoCE v1 and link-local addresses cross no router, so they are kept only where there is nothing better.
void keep_best(Addresses& addresses) {
  const auto grade = [](const PortAddress& address) {
    return std::pair(address.gid_type == verbs::kRoceV2, !address.is_link_local());
  };
  std::stable_sort(addresses.begin(), addresses.end(), [&](const PortAddress& one, const PortAddress& other) {
    return std::pair(grade(one), one.is_ipv4()) > std::pair(grade(other), other.is_ipv4());
  });
  while (!addresses.empty() &&
         (addresses.size() > AddressBook::kMaxAddresses || grade(addresses.back()) < grade(addresses[0]))) {
    addresses.pop_back();
  }
}

PortState roce_state(const Nic& nic, const verbs::PortAttr& attr) {
  if (nic.options.pkey_index) pkeys_of(nic, attr);
  const auto fixed = nic.gid_index();
  const Interfaces interfaces;
  PortState state;
  for (int index = fixed.value_or(0); index < (fixed ? *fixed + 1 : std::min(attr.gid_tbl_len, kMaxGids));
       ++index) {
    const auto entry = query_gid(nic, index);
    if (!entry) continue;
    const auto prefix_nbits = interfaces.prefix_nbits(*entry);
    PortAddress address = address_of(nic, attr, *entry);
    address.prefix_nbits = static_cast<uint8_t>(prefix_nbits.value_or(address.prefix_nbits));
    (prefix_nbits || fixed ? state.own : state.borrowed).push_back(address);
  }
  keep_best(state.own);
  keep_best(state.borrowed);
  state.fault =
      lacks(nic, fixed ? "GID " + std::to_string(*fixed) : "address in this network namespace").what();
  return state;
}

}  // namespace

PortState query_port_state(const Nic& nic) {
  PortState state;
  const Status status = attempt([&] {
    const verbs::PortAttr attr = query_active(nic);
    state = attr.link_layer == verbs::kEthernet ? roce_state(nic, attr) : infiniband_state(nic, attr);
  });
  if (!status.ok()) state.fault = status.text;
  return state;
}

PortAddress confirm_address(const Nic& nic, PortAddress address) {
  const verbs::PortAttr attr = query_active(nic);
  const auto entry = query_gid(nic, address.gid_index);
  PortAddress present = entry ? address_of(nic, attr, *entry) : PortAddress{};
  present.pkey = address.pkey;
  if (!(present == address)) throw address_changed(nic);
  address.mtu = present.mtu;
  return address;
}

uint16_t find_pkey_index(const Nic& nic, const PortAddress& address) {
  if (nic.options.pkey_index || address.ethernet)
    return static_cast<uint16_t>(nic.options.pkey_index.value_or(0));
  for (uint16_t index = 0, count = nic.query_port().pkey_tbl_len; index < count; ++index) {
    if (query_pkey(nic, index) == address.pkey) return index;
  }
  throw address_changed(nic);
}

}  // namespace kvflow
