// Removes keys, and answers once the disk cannot bring them back.
#pragma once

#include "store/visit.h"

namespace kvflow::store {

class Remove final : public Visit {
 public:
  Remove(Link& link, Node& node, Reader& in);

 private:
  bool step(bool) override;

  std::vector<uint8_t> found_;
  bool copied_ = false;
  uint64_t sync_ = 0;
};

// Removes a value, and stops any copy of it to another node.
void remove_value(Node& node, Id id);

}  // namespace kvflow::store
