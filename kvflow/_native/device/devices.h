// The devices that an engine has opened, of any kind.
#pragma once

#include "device/device_mover.h"
#include "staging/staging_pools.h"

namespace kvflow {

class Devices {
 public:
  Devices(Runtime& runtime, StagingPools& pools) : runtime_(runtime), pools_(pools) {}

  // Call it without the lock, from one thread at a time, before the device's memory is registered.
  // Each kind of device gets up to `staging_nbytes` of pinned memory.
  void open(Device device, uint64_t staging_nbytes, Seconds copy_timeout);
  // Called without the lock, once the engine has no work left.
  void stop();

  // The rest are called under the lock.
  bool empty() const { return movers_.empty(); }
  StagingPools& pools() { return pools_; }
  // As `open` was given it.
  uint64_t staging_nbytes() const { return staging_nbytes_; }
  // Throws unless it is open.
  DeviceMover& operator[](Device device) const;
  void report(std::map<std::string, uint64_t>& stats) const;

 private:
  void allocate_pinned(std::string_view kind, const Pool::Allocated& allocated);

  Runtime& runtime_;
  StagingPools& pools_;
  std::map<Device, std::shared_ptr<DeviceMover>> movers_;
  uint64_t staging_nbytes_ = 0;
};

}  // namespace kvflow
