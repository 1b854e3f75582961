#include "device/ipc_keys.h"

#include <map>
#include <mutex>

#include "device/acl.h"

namespace kvflow {
namespace {

constexpr size_t kKeyNbytes = 65;

struct Opened {
  IpcKey key;    // With its address in this process.
  int importer;  // The device that opened it, or -1 for the owner.
  int uses = 0;
};

struct Table {
  std::mutex mutex;
  std::map<std::string, Opened> opened;
};

Table& table() {
  static auto* const all = new Table;
  return *all;
}

IpcKey allocation_of(const Tensor& tensor) {
  IpcKey key{tensor.address + tensor.low, static_cast<uint64_t>(tensor.high - tensor.low), {}};
  // Without this call, only a tensor that is a whole allocation has a key.
  if (const auto find = acl::library().aclrtMemGetAddressRange) {
    void* base = nullptr;
    acl::check(find(reinterpret_cast<void*>(key.address), &base, &key.nbytes), "finding an allocation");
    key.address = reinterpret_cast<uint64_t>(base);
  }
  if (!key.holds(tensor)) throw Failure(Code::kDevice, "a tensor spans several allocations");
  return key;
}

}  // namespace

void IpcKeys::export_all(const Memory& memory) {
  std::lock_guard lock(table().mutex);
  auto& opened = table().opened;
  for (const Tensor& tensor : memory.tensors) {
    const auto holds_it = [&](const IpcKey& key) { return key.holds(tensor); };
    if (tensor.low == tensor.high || std::any_of(keys.begin(), keys.end(), holds_it)) continue;
    auto known = std::find_if(opened.begin(), opened.end(), [&](auto& each) {
      return each.second.importer < 0 && holds_it(each.second.key);
    });
    if (known == opened.end()) {
      IpcKey key = allocation_of(tensor);
      acl::check(acl::library().aclrtIpcMemGetExportKey(reinterpret_cast<void*>(key.address), key.nbytes,
                                                        key.text, kKeyNbytes, 0),
                 "exporting device memory");
      known = opened.emplace(key.text, Opened{key, -1}).first;
    }
    ++known->second.uses;
    keys.push_back(known->second.key);
  }
}

void IpcKeys::allow(int32_t pid) {
  for (const IpcKey& key : keys)
    acl::check(acl::library().aclrtIpcMemSetImportPid(key.text, &pid, 1), "opening device memory to a peer");
}

std::vector<uint64_t> IpcKeys::import_all(const std::vector<IpcKey>& theirs, int device) {
  std::lock_guard lock(table().mutex);
  std::vector<uint64_t> addresses;
  for (IpcKey key : theirs) {
    key.text[kKeyNbytes] = 0;
    auto known = table().opened.find(key.text);
    if (known == table().opened.end()) {
      void* at = nullptr;
      acl::check(acl::library().aclrtIpcMemImportByKey(&at, key.text, acl::kImportWithPeerAccess),
                 "importing device memory");
      key.address = reinterpret_cast<uint64_t>(at);
      known = table().opened.emplace(key.text, Opened{key, device}).first;
    }
    if (known->second.importer >= 0 && known->second.importer != device)
      throw Failure(Code::kDevice, "another device has imported it");
    ++known->second.uses;
    keys.push_back(known->second.key);
    addresses.push_back(known->second.key.address);
  }
  return addresses;
}

void IpcKeys::close() {
  std::lock_guard lock(table().mutex);
  for (const IpcKey& key : std::exchange(keys, {})) {
    if (--table().opened.at(key.text).uses > 0) continue;
    acl::library().aclrtIpcMemClose(key.text);
    table().opened.erase(key.text);
  }
}

}  // namespace kvflow
