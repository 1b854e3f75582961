// Handles on device memory that other processes may open. They belong to the process, so engines share them.
#pragma once

#include "device/runtime.h"

namespace kvflow {

// One registration's use of some handles, each of which is closed with its last use. Call its methods on the
// device's thread, without the lock.
class IpcHandles : Counted {
 public:
  explicit IpcHandles(DeviceContext& context) : context_(context) {}

  // Lets one importer open all of `memory`, and writes what it needs to `out`. Throws if any part cannot be
  // exported.
  void export_to(std::string_view importer_id, const Memory& memory, Buffer& out);
  static std::vector<IpcHandle> decode(Reader& in);
  // Opens the handles, and changes the addresses of `tensors` from the exporter's to this process's.
  void import(const std::vector<IpcHandle>& theirs, std::vector<Tensor>& tensors);
  void close();

 private:
  void export_all(const Memory& memory);

  DeviceContext& context_;
  std::vector<IpcHandle> handles_;
};

}  // namespace kvflow
