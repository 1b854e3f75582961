// What staging works with: the movers that copy within this process, and the buffers between them.
#pragma once

#include "host/host.h"
#include "staging/pool.h"

namespace kvflow {

// Used under the lock. A device is added before any of its memory is registered.
class StagingPools {
 public:
  // The size of a buffer for packing short runs of host memory, and of one for a device's slices.
  static constexpr uint64_t kPackedNbytes = 1 << 20, kPinnedNbytes = 16 << 20;

  StagingPools(Runtime& runtime, Grants& grants);

  // Null if no one mover can copy between the two.
  Mover* mover(Device src, Device dst) const;
  // For slices that a peer takes from `src`.
  Pool& outgoing(Device src) { return src.on_host() ? packing_ : pinned(src).outgoing; }
  // For slices that this process brings in. One end or both are on a device.
  Pool& incoming(Device src, Device dst) { return pinned(dst.on_host() ? src : dst).incoming; }

  size_t buffers() const;
  uint64_t pinned_nbytes(Device device) { return pinned(device).buffers() * kPinnedNbytes; }
  uint64_t packed_nbytes = 0;

  void add_route(Device src, Device dst, Mover& mover) { routes_[{src, dst}] = &mover; }
  // Does nothing if that kind of pinned memory has its pools.
  void add_pinned(Device memory, uint64_t max_nbytes, const Pool::Allocate& allocate);
  void drop_devices() { routes_.clear(), pinned_.clear(); }

 private:
  // With one pool, two processes that had each filled theirs with incoming slices would wait for each other.
  struct PinnedPools {
    Pool incoming, outgoing;

    size_t buffers() const { return incoming.size() + outgoing.size(); }
  };

  PinnedPools& pinned(Device device) { return pinned_.at({device.kind(), Device::kHost}); }

  Runtime& runtime_;
  Grants& grants_;
  std::shared_ptr<Mover> host_;
  Pool packing_;
  std::map<std::pair<Device, Device>, Mover*> routes_;
  std::map<Device, PinnedPools> pinned_;
};

}  // namespace kvflow
