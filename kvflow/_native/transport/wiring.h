// Builds a link's stream and movers from what the handshake agreed.
#pragma once

#include "core/core.h"
#include "transport/neighbour.h"

namespace kvflow {

// The descriptors are duplicated, so the caller closes its own. `neighbour` is null unless `local` was
// agreed.
uint64_t wire_link(Core& core, Link::Terms terms, int control, const std::vector<int>& lanes,
                   Neighbour* neighbour);

}  // namespace kvflow
