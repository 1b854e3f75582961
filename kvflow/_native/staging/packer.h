// A source's half of staging: it gathers a slice into a buffer, and lends that to the reader.
#pragma once

#include "core/link.h"
#include "staging/staging_pools.h"

namespace kvflow {

class Packer : public std::enable_shared_from_this<Packer>, Counted {
 public:
  Packer(Runtime& runtime, StagingPools& pools) : runtime_(runtime), pools_(pools) {}

  // Serves a PACK call. `pool_for` gives the pool for a source on that device, or throws.
  void pack(Link& link, uint64_t id, Reader& body, const std::function<Pool&(Device)>& pool_for);

 private:
  class PackedSlice;
  struct Queue {
    std::deque<std::shared_ptr<PackedSlice>> waiting;
    size_t out = 0;
  };

  void admit(Pool& pool);

  Runtime& runtime_;
  StagingPools& pools_;
  std::unordered_map<Pool*, Queue> queues_;
};

}  // namespace kvflow
