// Builds a link's stream and movers from what the handshake agreed.
#pragma once

#include "device/npus.h"
#include "engine/core.h"

namespace kvflow {

// An engine's NPUs, from the first `use` until its core stops.
class Devices {
 public:
  void use(Core& core, int device, uint64_t staging_nbytes, Seconds patience);
  // Ends once no peer has any of this engine's device memory open.
  Event recall(Core& core, Seconds timeout);

 private:
  Npus* npus_ = nullptr;
};

}  // namespace kvflow
