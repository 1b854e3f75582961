#include "device/cuda/context.h"

#include "core/segment.h"
#include "device/cuda/on_device.h"
#include "device/cuda/pointers.h"
#include "device/cuda/stream.h"

namespace kvflow::cuda {

Context::Context(int index) : DeviceContext({kKind, index}) {
  const OnDevice there(index);
  // Now, since loading may wait for the device.
  if (const Status loading = attempt([&] { kernel_.emplace(index); }); !loading.ok())
    warning = loading.text + "; each run of bytes takes a copy of its own, which is several times slower";
}

std::unique_ptr<DeviceStream> Context::create_stream() { return std::make_unique<CopyStream>(*this); }

std::shared_ptr<char> Context::allocate_pinned(size_t nbytes) {
  const OnDevice there(device.index());
  const auto pages = std::make_shared<Segment>(nbytes);
  const int code = library().cuMemHostRegister(pages->data(), nbytes, kRegisterPortable | kRegisterMapped);
  return std::static_pointer_cast<char>(
      code == kSuccess ? owned<OnDevice>(device.index(), pages->data(), library().cuMemHostUnregister, pages)
                       : allocate_host(device.index(), nbytes));
}

IpcHandle Context::range_around(const Tensor& tensor) {
  const OnDevice there(device.index());
  const uint64_t begin = mapping_at(tensor.address + tensor.low).begin;
  return {begin, mapping_at(tensor.address + tensor.high - 1).end - begin, {}};
}

std::string Context::export_memory(const IpcHandle& range) {
  const OnDevice there(device.index());
  return export_range({range.address, range.address + range.nbytes});
}

uint64_t Context::import_memory(const IpcHandle& handle) {
  const OnDevice there(device.index());
  return import_range(handle, importable_, device.index());
}

void Context::close_handle(const IpcHandle& handle, bool imported) {
  if (!imported) return close_export(handle);
  attempt([&] {
    const OnDevice there(device.index());
    close_import(handle);
  });
}

}  // namespace kvflow::cuda
