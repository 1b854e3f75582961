// ACL's contexts, which decide the device that a thread's calls act on, and what a device's thread does in
// them.
#pragma once

#include "device/runtime.h"

namespace kvflow::acl {

constexpr const char* kKind = "npu";

// Makes a device's default context, which torch uses too, this thread's for a while.
class OnDevice {
 public:
  explicit OnDevice(int index);
  ~OnDevice();
  OnDevice(const OnDevice&) = delete;

 private:
  void* before_ = nullptr;
};

class Context final : public DeviceContext {
 public:
  explicit Context(int index) : DeviceContext({kKind, index}) {}
  ~Context() override;

  std::unique_ptr<DeviceStream> create_stream(Direction direction) override;
  bool is_complete(void* event) override;
  std::shared_ptr<char> allocate_pinned(size_t nbytes) override;
  IpcHandle export_memory(const Tensor& tensor) override;
  std::string importer_id() override;
  void allow_import(const IpcHandle& handle, std::string_view importer_id) override;
  uint64_t import_memory(const IpcHandle& handle) override;
  void close_handle(const IpcHandle& handle, bool imported) override;

 private:
  // torch_npu makes the default context stop at the first failure, so our streams need one of their own.
  // Events, IPC keys and pinned memory are shared with others, and stay in the default one.
  void enter_own();
  void enter_default();
  void enter(void* context);

  void* own_ = nullptr;
  void* entered_ = nullptr;
};

}  // namespace kvflow::acl
