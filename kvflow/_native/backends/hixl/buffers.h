// The only memory that HIXL is ever told of: kvflow's own buffers on one device.
#pragma once

#include "staging/pool.h"

namespace kvflow::hixl {

// They are all made at once, since a connection never sees memory that is registered after it.
class Buffers : Counted {
 public:
  static constexpr uint64_t kNbytes = 8 << 20;
  // Of the scratch buffer, which a new connection is tried on. Nothing uses what is read into it.
  static constexpr uint64_t kScratchNbytes = 2 << 20;

  struct Region {
    uint64_t address, nbytes;
  };

  // This and the destructor run on a thread of kvflow's. They and the next two need no lock.
  Buffers(Runtime& runtime, Grants& grants, Device device, uint64_t max_nbytes);
  ~Buffers() { free(); }

  const std::vector<Region>& regions() const { return regions_; }
  uint64_t scratch() const { return scratch_; }

  // A READ into the buffer at `address` did not complete, and may land at any time from now on. So it is
  // never lent again, and never freed.
  void retire(uint64_t address);
  uint64_t retired_nbytes() const { return (retired_.size() - retired_.count(scratch())) * kNbytes; }

  const Device device;
  PoolPair pools;

 private:
  uint64_t allocate(uint64_t nbytes);
  void free();

  std::vector<Region> regions_;
  uint64_t scratch_ = 0;
  std::vector<uint64_t> unpooled_;  // Those that neither pool has asked for yet.
  std::unordered_set<uint64_t> retired_;
};

}  // namespace kvflow::hixl
