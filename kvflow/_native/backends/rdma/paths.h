// Which pairs of addresses may connect a port to a peer, and in what order to try them.
#pragma once

#include <map>

#include "backends/rdma/address.h"
#include "core/clock.h"

namespace kvflow {

struct Path {
  PortAddress own, theirs;
  size_t their_nic = 0;

  bool operator==(const Path& other) const {
    return own == other.own && theirs == other.theirs && their_nic == other.their_nic;
  }
};

using Paths = std::vector<Path>;

// Likeliest first: by subnet, then by the order of our own addresses, and then starting with the peer's port
// of the same number. Ports that are down keep their numbers.
Paths likely_paths(size_t nic, const Addresses& own, const AddressBook& theirs);

// The paths that an engine has lately found wanting. They are tried last, on any link to the same host.
class PathHistory {
 public:
  // The right path fails too while a switch is out, so no failure counts for longer than this.
  static constexpr Seconds kLifetime = 300;

  void failed(const Path& path, Seconds when);
  void worked(const Path& path) { failed_.erase(key_of(path)); }
  Paths in_order(Paths paths, Seconds when) const;

 private:
  static std::string key_of(const Path& path);

  std::map<std::string, Seconds> failed_;  // When each last did.
};

}  // namespace kvflow
