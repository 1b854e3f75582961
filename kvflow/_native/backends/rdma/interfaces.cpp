#include "backends/rdma/interfaces.h"

#include <ifaddrs.h>
#include <net/if.h>
#include <netinet/in.h>
#include <netpacket/packet.h>

#include <cstring>
#include <memory>

namespace kvflow {
namespace {

// An IPv4 address takes the last four bytes, as in ::ffff:10.0.0.1.
verbs::Gid ip_gid(const sockaddr* address) {
  verbs::Gid gid{{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff}};
  if (address->sa_family == AF_INET) {
    std::memcpy(gid.raw + 12, &reinterpret_cast<const sockaddr_in*>(address)->sin_addr, 4);
  } else {
    std::memcpy(gid.raw, &reinterpret_cast<const sockaddr_in6*>(address)->sin6_addr, 16);
  }
  return gid;
}

// The GID that the kernel derives from a port's MAC address, even if that has no IP address.
verbs::Gid default_gid(const sockaddr* address) {
  const unsigned char* const mac = reinterpret_cast<const sockaddr_ll*>(address)->sll_addr;
  const auto first = static_cast<uint8_t>(mac[0] ^ 2);
  return {{0xfe, 0x80, 0, 0, 0, 0, 0, 0, first, mac[1], mac[2], 0xff, 0xfe, mac[3], mac[4], mac[5]}};
}

int mask_nbits(const sockaddr* mask) {
  int nbits = mask->sa_family == AF_INET ? 80 : 0;  // The zeros that begin an IPv4 GID count too.
  for (const uint8_t byte : ip_gid(mask).raw) nbits += __builtin_popcount(byte);
  return nbits;
}

}  // namespace

Interfaces::Interfaces() {
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) < 0) return;
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> list(first, freeifaddrs);
  for (const ifaddrs* at = first; at; at = at->ifa_next) {
    const int family = at->ifa_addr ? at->ifa_addr->sa_family : AF_UNSPEC;
    if (family == AF_PACKET) {
      const unsigned interface = reinterpret_cast<const sockaddr_ll*>(at->ifa_addr)->sll_ifindex;
      addresses_.push_back({default_gid(at->ifa_addr), interface, 64});
    } else if ((family == AF_INET || family == AF_INET6) && at->ifa_netmask) {
      addresses_.push_back({ip_gid(at->ifa_addr), if_nametoindex(at->ifa_name), mask_nbits(at->ifa_netmask)});
    }
  }
}

std::optional<int> Interfaces::prefix_nbits(const verbs::GidEntry& entry) const {
  // Each namespace numbers its interfaces by itself, and two may use one address, so neither alone tells.
  for (const Address& address : addresses_) {
    if (address.interface == entry.ndev_ifindex && !std::memcmp(&address.gid, &entry.gid, sizeof entry.gid))
      return address.prefix_nbits;
  }
  return {};
}

}  // namespace kvflow
