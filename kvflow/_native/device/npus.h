// An engine's NPUs, and the pinned buffers through which their memory reaches the host.
#pragma once

#include "backends/ipc/exports.h"
#include "device/npu.h"

namespace kvflow {

class Npus final : public Service, public Accelerator {
 public:
  Npus(Runtime& runtime, Grants& grants, uint64_t staging_nbytes, Seconds patience);

  void use(int device);
  Npu& operator[](int device) { return *devices_.at(device); }

  Mover* mover(Device src, Device dst) override;
  Pool& pool(bool incoming) override { return *pools_[incoming]; }
  void after(std::shared_ptr<Gate> gate, std::shared_ptr<Operation> waiter,
             std::function<void(const Status&)> passed) override;

  void report(std::map<std::string, uint64_t>& stats) const override;
  void stop() override;

  Exports exports;

 private:
  void allocate(const Pool::Allocated& allocated);

  Runtime& runtime_;
  const Seconds patience_;
  std::map<int, std::shared_ptr<Npu>> devices_;
  std::unique_ptr<Pool> pools_[2];
};

}  // namespace kvflow
