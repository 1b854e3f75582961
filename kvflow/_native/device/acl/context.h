// ACL's contexts, which decide the device that a thread's calls act on, and what a device's thread does in
// them.
#pragma once

#include "device/owned.h"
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

// For a thread of kvflow's, which need not go back to the context that it was in.
void enter_default_context(int index);

// torch_npu makes the default context stop at the first failure, so streams of ours need another. It is made
// at its first use, and any number of threads may be in it.
class OwnContext {
 public:
  explicit OwnContext(int index) : index_(index) {}
  ~OwnContext();

  // Makes it this thread's, which must be one of kvflow's.
  void enter();

 private:
  const int index_;
  std::mutex mutex_;
  void* handle_ = nullptr;
};

class Context final : public DeviceContext {
 public:
  explicit Context(int index) : DeviceContext({kKind, index}), own_(index) {}

  std::unique_ptr<DeviceStream> create_stream() override;
  std::shared_ptr<char> allocate_pinned(size_t nbytes) override;
  IpcHandle range_around(const Tensor& tensor) override;
  std::string export_memory(const IpcHandle& range) override;
  std::string importer_id() override;
  void allow_import(const IpcHandle& handle, std::string_view importer_id) override;
  uint64_t import_memory(const IpcHandle& handle) override;
  void close_handle(const IpcHandle& handle, bool imported) override;

 private:
  // IPC keys and pinned memory are shared with others, and stay in the default context.
  void enter_default() { enter_default_context(device.index()); }

  OwnContext own_;
};

}  // namespace kvflow::acl
