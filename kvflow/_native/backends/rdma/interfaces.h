// The addresses of this network namespace. A port's GID table also lists those of every other.
#pragma once

#include <optional>
#include <vector>

#include "backends/rdma/verbs.h"

namespace kvflow {

class Interfaces {
 public:
  // Asks the kernel, and so may block. Where that is forbidden, the namespace seems to have no address.
  Interfaces();

  // The length of the subnet's prefix in a RoCE GID, if that is an address of this namespace.
  std::optional<int> prefix_nbits(const verbs::GidEntry& entry) const;

 private:
  struct Address {
    verbs::Gid gid;
    unsigned interface;
    int prefix_nbits;
  };

  std::vector<Address> addresses_;
};

}  // namespace kvflow
