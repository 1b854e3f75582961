// What an engine has for copying within its own process: the host's mover, the devices', and buffers between
// them.
#pragma once

#include <sys/mman.h>

#include "core/operation.h"
#include "host/host.h"
#include "staging/pool.h"

namespace kvflow {

// A point in a caller's stream, which work on device memory must come after.
class Gate : Counted {
 public:
  virtual ~Gate() = default;
};

class Accelerator {
 public:
  static constexpr uint64_t kBufferNbytes = 16 << 20;

  // Null if the device cannot copy between the two by itself.
  virtual Mover* mover(Device src, Device dst) = 0;
  // Two pools, or two processes that each filled theirs with incoming slices would wait for each other.
  virtual Pool& pool(bool incoming) = 0;
  // Calls back once the gate has been passed, unless `waiter` has its outcome by then.
  virtual void after(std::shared_ptr<Gate> gate, std::shared_ptr<Operation> waiter,
                     std::function<void(const Status&)> passed) = 0;

 protected:
  ~Accelerator() = default;
};

class Depot {
 public:
  static constexpr uint64_t kPackedNbytes = 1 << 20;

  Depot(Runtime& runtime, Grants& grants)
      : host_(std::make_shared<HostMover>(runtime)),
        packing_(runtime, grants, {kPackedNbytes, 32, {}}, map_pages) {}

  Mover* mover(Device src, Device dst) {
    return src.on_host() && dst.on_host() ? host_.get() : accelerator->mover(src, dst);
  }
  Pool& outgoing(Device src) { return src.on_host() ? packing_ : accelerator->pool(false); }
  size_t buffers() {
    return packing_.size() +
           (accelerator ? accelerator->pool(true).size() + accelerator->pool(false).size() : 0);
  }

  uint64_t packed_nbytes = 0;
  Accelerator& opened() const {
    if (!accelerator) throw Failure(Code::kInvalid, "the engine has no device memory to order");
    return *accelerator;
  }

  // Set before any device memory is registered.
  Accelerator* accelerator = nullptr;

 private:
  // Pages of its own: on older kernels a forked child loses those that are registered for RDMA.
  static void map_pages(const Pool::Allocated& allocated) {
    void* const pages =
        mmap(nullptr, kPackedNbytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (pages == MAP_FAILED)
      return allocated(nullptr, system_failure(Code::kCapacity, "making a buffer").status);
    allocated({static_cast<char*>(pages), [](char* mapped) { munmap(mapped, kPackedNbytes); }}, {});
  }

  std::shared_ptr<Mover> host_;
  Pool packing_;
};

}  // namespace kvflow
