// Which formats a node has of each key.
#pragma once

#include "store/visit.h"

namespace kvflow::store {

class LookUp final : public Visit {
 public:
  LookUp(Link& link, Node& node, Reader& in)
      : Visit(link, node),
        uses_(in.get<uint8_t>()),
        families_(in.get_array<uint64_t>()),
        keys_(get_keys(in)) {}

 private:
  bool step(bool) override;

  const bool uses_;  // Whether it counts as using the values.
  const std::vector<uint64_t> families_;
  const std::vector<Key> keys_;
};

}  // namespace kvflow::store
