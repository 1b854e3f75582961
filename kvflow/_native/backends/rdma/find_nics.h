// Opens the ports that an engine is to use.
#pragma once

#include "backends/rdma/nic.h"

namespace kvflow {

// In the order of their names, so that hosts of one kind number them alike. Ports that are down are among
// them. Throws if there is none, or if `options` cannot be met. It may block.
Nics find_nics(const verbs::Library& lib, const RdmaOptions& options);

}  // namespace kvflow
