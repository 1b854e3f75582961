#include "device/acl/context.h"

#include <sys/utsname.h>

#include "core/segment.h"
#include "device/acl/acl.h"
#include "device/acl/stream.h"

namespace kvflow::acl {
namespace {

constexpr size_t kKeyNbytes = 65;  // An IPC key is text, and this includes its terminator.

// Finding it may make it this thread's.
void* default_context(int index) {
  static auto& known = *new std::map<std::pair<int, int>, void*>;
  const std::pair key(fork_generation(), index);
  {
    std::lock_guard lock(process_mutex());
    if (known.count(key)) return known[key];
  }
  // Counted, and never undone: the device stays open for as long as its memory may be in use.
  void* context = nullptr;
  check(library().aclrtSetDevice(index), ("opening " + Device(kKind, index).name()).c_str());
  check(library().aclrtGetCurrentContext(&context), "finding a device's context");
  std::lock_guard lock(process_mutex());
  return known[key] = context;
}

// The vendor says that registering ordinary pages goes wrong up to Linux 5.10, and not that the call fails.
bool may_register_pages() {
  utsname system{};
  std::pair version(0, 0);
  uname(&system);
  sscanf(system.release, "%d.%d", &version.first, &version.second);
  return library().aclrtHostRegisterV2 && library().aclrtHostUnregister && version > std::pair(5, 10);
}

// The allocation or the mapping that holds this byte. Before CANN 9.0, only its page up to that byte is
// known.
IpcHandle mapping_at(uint64_t address) {
  void* base = reinterpret_cast<void*>(address);
  if (size_t nbytes = 0; const auto find = library().aclrtMemGetAddressRange) {
    check(find(base, &base, &nbytes), "finding an allocation");
    return {reinterpret_cast<uint64_t>(base), nbytes, {}};
  }
  PointerAttributes found{};
  check(library().aclrtPointerGetAttributes(base, &found), "finding a page's size");
  const uint64_t offset = address % std::max(found.pageSize, 1u);
  return {address - offset, offset + 1, {}};
}

}  // namespace

OnDevice::OnDevice(int index) {
  if (library().aclrtGetCurrentContext(&before_) != kSuccess) {
    before_ = nullptr;
    library().aclGetRecentErrMsg();
  }
  void* const context = default_context(index);
  if (context == before_)
    before_ = nullptr;
  else
    check(library().aclrtSetCurrentContext(context), "entering a device's context");
}

OnDevice::~OnDevice() {
  if (before_) library().aclrtSetCurrentContext(before_);
}

OwnContext::~OwnContext() {
  if (handle_ && attempt([&] { enter(); }).ok()) library().aclrtDestroyContext(handle_);
}

void OwnContext::enter() {
  std::lock_guard lock(mutex_);
  if (!handle_) check(library().aclrtCreateContext(&handle_, index_), "making a context");
  check(library().aclrtSetCurrentContext(handle_), "entering a context");
}

void enter_default_context(int index) {
  check(library().aclrtSetCurrentContext(default_context(index)), "entering a device's context");
}

std::unique_ptr<DeviceStream> Context::create_stream() {
  return std::make_unique<CopyStream>(device.index(), own_, tasks);
}

std::shared_ptr<char> Context::allocate_pinned(size_t nbytes) {
  enter_default();
  if (may_register_pages()) {
    const auto pages = std::make_shared<Segment>(nbytes);
    if (library().aclrtHostRegisterV2(pages->data(), nbytes, kPinPages) == kSuccess)
      return {owned<OnDevice>(device.index(), pages->data(), library().aclrtHostUnregister, pages),
              pages->data()};
    library().aclGetRecentErrMsg();
  }
  void* made = nullptr;
  check(library().aclrtMallocHost(&made, nbytes), "allocating pinned memory");
  return std::static_pointer_cast<char>(owned<OnDevice>(device.index(), made, library().aclrtFreeHost));
}

IpcHandle Context::range_around(const Tensor& tensor) {
  enter_default();
  // An expandable segment is a row of mappings, and an export may span several.
  const uint64_t end = tensor.address + tensor.high;
  const uint64_t first = mapping_at(tensor.address + tensor.low).address;
  const IpcHandle last = mapping_at(end - 1);
  return {first, last.address + last.nbytes - first, {}};
}

std::string Context::export_memory(const IpcHandle& range) {
  enter_default();
  char key[kKeyNbytes + 1] = {};
  check(library().aclrtIpcMemGetExportKey(reinterpret_cast<void*>(range.address), range.nbytes, key,
                                          kKeyNbytes, 0),
        "exporting device memory");
  return key;
}

std::string Context::importer_id() {
  enter_default();
  // The pid that the driver knows, which in a container is not this process's own.
  int32_t pid = 0;
  check(library().aclrtDeviceGetBareTgid(&pid), "finding this process's id");
  return std::string(Buffer().put(pid).view());
}

void Context::allow_import(const IpcHandle& handle, std::string_view importer_id) {
  enter_default();
  auto pid = Reader(importer_id).get<int32_t>();
  check(library().aclrtIpcMemSetImportPid(handle.bytes.c_str(), &pid, 1), "opening device memory to a peer");
}

uint64_t Context::import_memory(const IpcHandle& handle) {
  if (handle.bytes.size() > kKeyNbytes || handle.bytes.find('\0') != std::string::npos)
    throw malformed("an IPC key that is not one");
  enter_default();
  char key[kKeyNbytes + 1] = {};  // In case the library reads a whole key's length.
  handle.bytes.copy(key, kKeyNbytes);
  void* at = nullptr;
  check(library().aclrtIpcMemImportByKey(&at, key, kImportWithPeerAccess), "importing device memory");
  return reinterpret_cast<uint64_t>(at);
}

void Context::close_handle(const IpcHandle& handle, bool) {
  if (attempt([&] { enter_default(); }).ok()) library().aclrtIpcMemClose(handle.bytes.c_str());
}

}  // namespace kvflow::acl
