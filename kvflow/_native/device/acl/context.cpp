#include "device/acl/context.h"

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

Context::~Context() {
  if (own_ && attempt([&] { enter(own_); }).ok()) library().aclrtDestroyContext(own_);
}

void Context::enter_own() {
  if (!own_) {
    entered_ = nullptr;
    check(library().aclrtCreateContext(&own_, device.index()), "making a context");
  }
  enter(own_);
}

void Context::enter_default() { enter(default_context(device.index())); }

void Context::enter(void* context) {
  if (context != entered_) check(library().aclrtSetCurrentContext(context), "entering a context");
  entered_ = context;
}

std::unique_ptr<DeviceStream> Context::create_stream(Direction direction) {
  return std::make_unique<CopyStream>(device.index(), direction, [this] { enter_own(); });
}

bool Context::is_complete(void* event) {
  enter_default();
  int status = 0;
  check(library().aclrtQueryEventStatus(event, &status), "waiting for the caller's stream");
  return status == kEventComplete;
}

std::shared_ptr<char> Context::allocate_pinned(size_t nbytes) {
  enter_default();
  void* made = nullptr;
  check(library().aclrtMallocHost(&made, nbytes), "allocating pinned memory");
  return {static_cast<char*>(made), [index = device.index()](char* pinned) {
            attempt([&] {
              const OnDevice there(index);
              library().aclrtFreeHost(pinned);
            });
          }};
}

IpcHandle Context::export_memory(const Tensor& tensor) {
  enter_default();
  void* base = reinterpret_cast<void*>(tensor.address + tensor.low);
  size_t nbytes = tensor.high - tensor.low;
  // Without this call, only a tensor that is a whole allocation has a key.
  if (const auto find = library().aclrtMemGetAddressRange)
    check(find(base, &base, &nbytes), "finding an allocation");
  IpcHandle handle{reinterpret_cast<uint64_t>(base), nbytes, {}};
  if (!handle.holds(tensor)) throw Failure(Code::kDevice, "a tensor spans several allocations");
  char key[kKeyNbytes + 1] = {};
  check(library().aclrtIpcMemGetExportKey(base, nbytes, key, kKeyNbytes, 0), "exporting device memory");
  handle.bytes = key;
  return handle;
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
