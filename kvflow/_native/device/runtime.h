// All that kvflow needs of an accelerator's vendor. To add one, implement these three classes in a folder
// beside this file, and define a `DeviceRuntime::Registration` there.
//
// Any call may block, destructors included, so none is made under an engine's lock. They throw `Failure`.
#pragma once

#include "core/mover.h"

namespace kvflow {

// A range of device memory that other processes can open.
struct IpcHandle {
  uint64_t address = 0, nbytes = 0;
  std::string bytes;  // Only the runtime reads them. They differ for two allocations.

  bool holds(const Tensor& tensor) const {
    return address <= tensor.address + tensor.low && tensor.address + tensor.high <= address + nbytes;
  }
};

// A stream of kvflow's own, which one thread at a time uses. Destroying it waits until it is idle.
class DeviceStream {
 public:
  virtual ~DeviceStream() = default;

  // Queues the slice, whose host end is pinned. If this throws, a part of it may have been queued.
  // It may call `drain`, which waits for what is queued so far, or throws. It may also copy before it
  // returns.
  virtual void copy(const Slice& slice, const std::function<void()>& drain) = 0;
  // Gives `kDeadline` if the stream is still busy, and `kDevice` if a copy has failed. Where the vendor has
  // no timeout, it waits for as long as it takes.
  virtual Status wait(Seconds timeout) = 0;
  // Drops what is queued, if the vendor has a call for that. False if that call failed.
  virtual bool abort() = 0;
};

// One engine's use of one device. Several threads may call `create_stream` at once, and one the rest.
class DeviceContext {
 public:
  explicit DeviceContext(Device device) : device(device) {}
  virtual ~DeviceContext() = default;

  virtual std::unique_ptr<DeviceStream> create_stream() = 0;
  // Any of this runtime's devices can copy to and from it, and any thread may drop it. It is best made of a
  // `Segment`'s pages, which peers and NICs can read. Any other memory may cost a further copy.
  virtual std::shared_ptr<char> allocate_pinned(size_t nbytes) = 0;

  // The range to export for a tensor, as a handle with no bytes. No part of it can be freed before the
  // tensor.
  virtual IpcHandle range_around(const Tensor& tensor) = 0;
  // Gives the handle's bytes.
  virtual std::string export_memory(const IpcHandle& range) = 0;
  // Throws if this process opens no other's handles.
  virtual void check_may_import() {}
  // What an exporter's `allow_import` needs to know of this process.
  virtual std::string importer_id() = 0;
  // `importer_id` comes from a peer, as does the handle that is imported, so check both.
  virtual void allow_import(const IpcHandle& handle, std::string_view importer_id) = 0;
  // Gives the range's address in this process.
  virtual uint64_t import_memory(const IpcHandle& handle) = 0;
  // Undoes an export or an import. The handle has this process's address. It does not throw.
  virtual void close_handle(const IpcHandle& handle, bool imported) = 0;

  const Device device;
  // Set by the constructor, if the device will work less well than it should.
  std::string warning;
  // The copies and launches that its streams have given the device.
  std::atomic<uint64_t> tasks{0};
};

// One vendor's library. Any thread may call it, and is left on the device that it was on.
class DeviceRuntime {
 public:
  // Define one at namespace scope. The runtime must not load its library until it is asked to open a device.
  struct Registration {
    explicit Registration(DeviceRuntime& runtime);
  };

  // `Device::kind`, and the name of the transport for copies within a process.
  virtual const char* kind() const = 0;
  // Ordinary host memory if the address is not this runtime's, or the process has not loaded the library.
  virtual Device locate(uint64_t address) = 0;
  virtual std::unique_ptr<DeviceContext> open(int index) = 0;
  // Lets a device copy from another, and says whether it can. It may be asked again.
  virtual bool enable_peer_access(int index, int peer) = 0;
  // Records an event on a caller's stream. 0 is the default stream. Any thread may drop the event.
  virtual std::shared_ptr<void> record_event(int index, uint64_t stream) = 0;
  // Sleeps until it has completed, or throws once it never will. Only kvflow's own threads call this.
  virtual void wait_for_event(int index, void* event) = 0;

 protected:
  ~DeviceRuntime() = default;
};

// Throws if no runtime is of that kind.
DeviceRuntime& runtime_of(Device device);
// Asks each runtime. Throws if one is in use and will not say.
Device locate(uint64_t address);
// Whether `device` can copy from `source` from now on.
bool enable_peer_access(Device device, Device source);

// A point in a caller's stream, which work on device memory must come after.
struct StreamEvent : Counted {
  StreamEvent(Device device, uint64_t stream);

  void wait() const { runtime_of(device).wait_for_event(device.index(), handle.get()); }

  const Device device;
  const uint64_t stream;
  const std::shared_ptr<void> handle;
  const uint64_t number;  // Grows with each event that is recorded.
};

}  // namespace kvflow
