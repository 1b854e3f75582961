// The NPU's NIC. It lands READs late and in no order, with no help from the source's process.
#pragma once

#include "sockets.h"

namespace standin::fabric {

struct Read {
  std::shared_ptr<Allocation> into;
  size_t offset, nbytes;
  Region from;
  size_t from_offset;
  // It waits for ever, as one from a dead source does on CANN 9.1.
  bool stuck = false;
  bool landed = false;
};

// All under the lock.
void post(const std::shared_ptr<Read>&);
// Its caller has heard that it completed.
void finish(const Read&);
// Its caller can no longer hear that. It lands when it would have, and again whenever a test says so.
void abandon(const std::shared_ptr<Read>&);

}  // namespace standin::fabric
