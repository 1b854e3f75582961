// Gives a vendor's handle back when its last owner drops it, on whichever thread that is.
#pragma once

#include <memory>

#include "core/fd.h"
#include "core/status.h"

namespace kvflow {

// `destroy` is called under the vendor's `OnDevice`, and never in a forked child, whose parent has the
// device.
template <class OnDevice>
std::shared_ptr<void> owned(int index, void* handle, int (*destroy)(void*),
                            std::shared_ptr<void> outliving = nullptr) {
  return {handle, [index, destroy, outliving, generation = fork_generation()](void* last) {
            if (generation != fork_generation()) return;
            attempt([&] {
              const OnDevice there(index);
              destroy(last);
            });
          }};
}

}  // namespace kvflow
