#include "backends/rdma/address.h"

#include <tuple>

namespace kvflow {
namespace {

constexpr int kGidNbits = 128;

template <size_t N>
bool starts_with(const verbs::Gid& gid, const uint8_t (&prefix)[N]) {
  return std::equal(prefix, prefix + N, gid.raw);
}

int common_nbits(const verbs::Gid& one, const verbs::Gid& other) {
  const auto [here, there] = std::mismatch(one.raw, std::end(one.raw), other.raw);
  if (here == std::end(one.raw)) return kGidNbits;
  return 8 * static_cast<int>(here - one.raw) + __builtin_clz(*here ^ *there) - 24;
}

// A floating LID lies inside the subnet prefix, and differs among the switches of one subnet.
verbs::Gid without_floating_lid(const PortAddress& address) {
  verbs::Gid gid = address.gid;
  if (address.floating_lid()) gid.raw[4] = gid.raw[5] = 0;
  return gid;
}

// Two limited members of a partition cannot talk to each other.
bool share_partition(uint16_t one, uint16_t other) {
  return !one || !other || (one ^ other) == kFullMember || (one == other && (one & kFullMember));
}

}  // namespace

bool PortAddress::operator==(const PortAddress& other) const {
  const auto entries = [](const PortAddress& of) {
    return std::tie(of.gid_index, of.gid_type, of.lid, of.pkey);
  };
  return common_nbits(gid, other.gid) == kGidNbits && entries(*this) == entries(other);
}

bool PortAddress::is_ipv4() const { return starts_with(gid, {0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff}); }

bool PortAddress::is_link_local() const { return ethernet && starts_with(gid, {0xfe, 0x80}); }

uint16_t PortAddress::floating_lid() const {
  return !ethernet && starts_with(gid, {0xfe, 0xc0, 0, 0}) ? gid.raw[4] << 8 | gid.raw[5] : 0;
}

bool PortAddress::shares_subnet(const PortAddress& other) const {
  return common_nbits(without_floating_lid(*this), without_floating_lid(other)) >= prefix_nbits;
}

int PortAddress::affinity(const PortAddress& other) const {
  const auto kind = [](const PortAddress& of) {
    return std::tuple(of.ethernet, of.gid_type, of.is_ipv4(), of.is_link_local());
  };
  if (kind(*this) != kind(other) || !share_partition(pkey, other.pkey)) return -1;
  if (shares_subnet(other)) return kGidNbits;
  // Routed rails are numbered by whole bytes, as in 10.RAIL.HOST.1. Further bits agree only by chance.
  return ethernet ? common_nbits(gid, other.gid) / 8 : 0;
}

bool AddressBook::has_address() const {
  return std::any_of(ports.begin(), ports.end(), [](const Addresses& port) { return !port.empty(); });
}

void AddressBook::encode(Buffer& out) const {
  for (const Addresses& addresses : ports) out.put_array(addresses);
}

AddressBook AddressBook::decode(Reader& in, size_t port_count) {
  AddressBook book{std::vector<Addresses>(port_count)};
  for (Addresses& addresses : book.ports) {
    addresses = in.get_array<PortAddress>();
    addresses.resize(std::min(addresses.size(), kMaxAddresses));
  }
  return book;
}

}  // namespace kvflow
