#include "device/ipc_handles.h"

namespace kvflow {
namespace {

struct Opened {
  IpcHandle handle;  // With its address in this process.
  bool imported;
  Device device;
  int uses = 0;
};

using Key = std::pair<std::string, std::string>;  // The kind of device, and the handle's bytes.

struct Table {
  std::mutex mutex;
  std::map<Key, Opened> opened;
};

Table& table() {
  static auto* const all = new Table;
  return *all;
}

Key key_of(Device device, const IpcHandle& handle) { return {std::string(device.kind()), handle.bytes}; }

auto find_holder(const std::vector<IpcHandle>& handles, const Tensor& tensor) {
  return std::find_if(handles.begin(), handles.end(), [&](auto& handle) { return handle.holds(tensor); });
}

}  // namespace

void IpcHandles::export_all(const Memory& memory) {
  std::lock_guard lock(table().mutex);
  auto& opened = table().opened;
  const Device device = context_.device;
  for (const Tensor& tensor : memory.tensors) {
    if (tensor.low == tensor.high || find_holder(handles_, tensor) != handles_.end()) continue;
    IpcHandle handle = context_.range_around(tensor);
    // Sharing another registration's wider range would keep memory exported after its owner has let go of it.
    auto known = std::find_if(opened.begin(), opened.end(), [&](auto& each) {
      const auto& [theirs, imported, its_device, uses] = each.second;
      return !imported && its_device == device && theirs.address == handle.address &&
             theirs.nbytes == handle.nbytes;
    });
    if (known == opened.end()) {
      handle.bytes = context_.export_memory(handle);
      known = opened.emplace(key_of(device, handle), Opened{handle, false, device}).first;
    }
    ++known->second.uses;
    handles_.push_back(known->second.handle);
  }
}

void IpcHandles::export_to(std::string_view importer_id, const Memory& memory, Buffer& out) {
  export_all(memory);
  out.put(static_cast<uint32_t>(handles_.size()));
  for (const IpcHandle& handle : handles_) {
    context_.allow_import(handle, importer_id);
    out.put(handle.address).put(handle.nbytes).put_text(handle.bytes);
  }
}

std::vector<IpcHandle> IpcHandles::decode(Reader& in) {
  std::vector<IpcHandle> handles;
  for (auto left = in.get<uint32_t>(); left > 0; --left)
    handles.push_back({in.get<uint64_t>(), in.get<uint64_t>(), std::string(in.get_text())});
  return handles;
}

void IpcHandles::import(const std::vector<IpcHandle>& theirs, std::vector<Tensor>& tensors) {
  std::lock_guard lock(table().mutex);
  auto& opened = table().opened;
  const Device device = context_.device;
  for (IpcHandle handle : theirs) {
    auto known = opened.find(key_of(device, handle));
    if (known == opened.end()) {
      handle.address = context_.import_memory(handle);
      known = opened.emplace(key_of(device, handle), Opened{handle, true, device}).first;
    }
    if (known->second.imported && !(known->second.device == device))
      throw Failure(Code::kDevice, "another device has imported it");
    ++known->second.uses;
    handles_.push_back(known->second.handle);
  }
  for (Tensor& tensor : tensors) {
    if (const auto holder = find_holder(theirs, tensor); holder != theirs.end())
      tensor.address += handles_[holder - theirs.begin()].address - holder->address;
    else if (tensor.low != tensor.high)
      throw malformed("a tensor outside its allocations");
  }
}

void IpcHandles::close() {
  std::lock_guard lock(table().mutex);
  for (const IpcHandle& handle : std::exchange(handles_, {})) {
    const auto known = table().opened.find(key_of(context_.device, handle));
    if (--known->second.uses > 0) continue;
    context_.close_handle(handle, known->second.imported);
    table().opened.erase(known);
  }
}

}  // namespace kvflow
