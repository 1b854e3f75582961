#include "engine/wiring.h"

namespace kvflow {

void Devices::use(Core& core, int device, uint64_t staging_nbytes, Seconds patience) {
  if (!npus_) {
    core.extend([&](Runtime& runtime, Grants& grants) {
      const auto npus = std::make_shared<Npus>(runtime, grants, staging_nbytes, patience);
      core.depot().accelerator = npus_ = npus.get();
      return npus;
    });
  }
  const OnDevice opened_outside_the_lock(device);
  core.extend([&](Runtime&, Grants&) { return npus_->use(device), nullptr; });
}

Event Devices::recall(Core& core, Seconds timeout) {
  return core.start(
      [&](auto wait) { npus_ ? npus_->exports.recall([wait] { wait->conclude({}); }) : wait->conclude({}); },
      timeout);
}

}  // namespace kvflow
