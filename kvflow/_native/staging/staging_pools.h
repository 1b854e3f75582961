// What staging works with: the movers that copy within this process, and the buffers between them.
#pragma once

#include "host/host.h"
#include "staging/pool.h"

namespace kvflow {

// Used under the lock. A device is added before any of its memory is registered.
class StagingPools {
 public:
  // The size of a buffer for slices of host memory, and of one for a device's.
  static constexpr uint64_t kHostNbytes = 1 << 20, kPinnedNbytes = 16 << 20;

  StagingPools(Runtime& runtime, Grants& grants);

  // Null if no one mover can copy between the two.
  Mover* mover(Device src, Device dst) const;
  // For slices that a peer takes from `src`.
  Pool& outgoing(Device src) { return pools_for(src).outgoing; }
  // For slices that this process brings in.
  Pool& incoming(Device src, Device dst) { return pools_for(dst.on_host() ? src : dst).incoming; }

  uint64_t pinned_nbytes(Device device) { return pools_for(device).buffers() * kPinnedNbytes; }
  uint64_t packed_nbytes = 0;

  void add_route(Device src, Device dst, Mover& mover) { routes_[{src, dst}] = &mover; }
  // Does nothing if that kind of pinned memory has its pools.
  void add_pinned(Device memory, uint64_t max_nbytes, const Pool::Allocate& allocate);
  void drop_devices() { routes_.clear(), pinned_.clear(); }

 private:
  PoolPair& pools_for(Device device) {
    return device.on_host() ? plain_ : pinned_.at({device.kind(), Device::kHost});
  }

  Runtime& runtime_;
  Grants& grants_;
  std::shared_ptr<Mover> host_;
  PoolPair plain_;
  std::map<std::pair<Device, Device>, Mover*> routes_;
  std::map<Device, PoolPair> pinned_;
};

}  // namespace kvflow
