// Movers whose slices are copies made by this host's CPUs.
#pragma once

#include "core/mover.h"

namespace kvflow {

// Copies within this process. A subclass reads from elsewhere.
class HostMover : public Mover {
 public:
  explicit HostMover(Runtime& runtime, const char* name = "host");

 protected:
  void post(const Slice& slice) override;
  // Runs on a worker without the lock, unless the whole move is small. May throw.
  virtual void copy(const Slice& slice) const;

  static void copy_from(const Bases& source, const Slice& slice);
};

}  // namespace kvflow
