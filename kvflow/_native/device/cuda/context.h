// One engine's use of one GPU.
#pragma once

#include "device/cuda/copy_kernel.h"
#include "device/cuda/sharing.h"

namespace kvflow::cuda {

class Context final : public DeviceContext {
 public:
  explicit Context(int index);

  // Empty if it could not be loaded.
  const std::optional<CopyKernel>& kernel() const { return kernel_; }

  std::unique_ptr<DeviceStream> create_stream() override;
  std::shared_ptr<char> allocate_pinned(size_t nbytes) override;
  IpcHandle range_around(const Tensor& tensor) override;
  std::string export_memory(const IpcHandle& range) override;
  void check_may_import() override { importable_.check_any(); }
  // The driver keeps no list of importers.
  std::string importer_id() override { return {}; }
  void allow_import(const IpcHandle&, std::string_view) override {}
  uint64_t import_memory(const IpcHandle& handle) override;
  void close_handle(const IpcHandle& handle, bool imported) override;

  std::atomic<int> streams_with_launches{0};

 private:
  const Importable importable_;
  std::optional<CopyKernel> kernel_;
};

}  // namespace kvflow::cuda
