// Device memory shared between processes. A key names a record in a file that its exporter holds open.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstring>

#include "../processes.h"
#include "acl.h"

namespace standin {
namespace {

constexpr size_t kKeyNbytes = 65;
constexpr uint64_t kAnyPid = 1, kWithPeerAccess = 1;
// As in a container, the pid that the driver knows is not the one from getpid().
constexpr int32_t kBarePidOffset = 1 << 24;

struct Record {
  int serial, file, device;
  size_t offset, nbytes;
  bool any_pid;
  std::atomic<bool> open;
  Pids allowed, importers;
};

struct Export {
  Record* record;
  int file;
  std::shared_ptr<Allocation> memory;
};

struct Import {
  Record* record;
  std::shared_ptr<Allocation> memory;
  int count;
};

auto& exports = *new std::map<std::string, Export>;
auto& imports = *new std::map<std::string, Import>;

Record* map_record(int file) {
  void* address = mmap(nullptr, sizeof(Record), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  return address == MAP_FAILED ? nullptr : static_cast<Record*>(address);
}

Import open_import(const char* key) {
  int pid, number, serial;
  insist(sscanf(key, "%d:%d:%d", &pid, &number, &serial) == 3, "malformed key");
  insist(pid != host_pid(), "import of this process's own key");
  int file = open_theirs(pid, number);
  Record* record = file >= 0 && lseek(file, 0, SEEK_END) == sizeof(Record) ? map_record(file) : nullptr;
  if (file >= 0) close(file);
  if (!record) throw Failure{kDriverFault, "the key is no longer exported"};
  bool listed =
      record->any_pid || std::count(record->allowed, record->allowed + 64, host_pid() + kBarePidOffset);
  int memory = listed ? open_theirs(pid, record->file) : -1;
  bool current = record->serial == serial && record->open;
  if (memory < 0 || !current) {
    if (memory >= 0) close(memory);
    munmap(record, sizeof(Record));
    insist(listed || !current, "importer not on the pid list", kDriverFault);
    throw Failure{kDriverFault, "the key is no longer exported"};
  }
  replace_one(record->importers, 0, host_pid());
  return {record,
          add_device_memory(Allocation::kImported, record->device, record->nbytes, memory, record->offset),
          0};
}

void close_import(const char* key) {
  Import& import = imports.at(key);
  --state().gauges["imports"];
  if (--import.count) return;
  remove_allocation(*import.memory);
  replace_one(import.record->importers, host_pid(), 0);
  munmap(import.record, sizeof(Record));
  imports.erase(key);
}

void close_export(const char* key) {
  auto& [record, file, memory] = exports.at(key);
  record->open = false;
  if (any_alive(record->importers)) violate("exporter closed before its importer");
  --memory->exports;
  --state().gauges["exports"];
  munmap(record, sizeof(Record));
  close(file);
  exports.erase(key);
}

}  // namespace

EXPORT int aclrtDeviceGetBareTgid(int32_t* pid) {
  return call(__func__, [&](Lock&) { *pid = host_pid() + kBarePidOffset; });
}

EXPORT int aclrtIpcMemGetExportKey(void* address, size_t nbytes, char* key, size_t key_nbytes,
                                   uint64_t flags) {
  return call(__func__, [&](Lock&) {
    static int serial;
    auto memory = allocation_at(Vendor::kAcl, address);
    insist(key_nbytes == kKeyNbytes, "a key takes 65 bytes");
    insist(memory && memory->device != kHost && memory->kind != Allocation::kImported,
           "export of what is not device memory");
    insist(memory->device == current_device(), "memory of another context", kWrongContext);
    const size_t offset = static_cast<char*>(address) - memory->address;
    if (memory->kind == Allocation::kKeyless || offset % memory->page_nbytes() ||
        nbytes > memory->nbytes - offset)
      throw Failure{kDriverFault, "not a mapped range that starts on a page"};
    int file = memfd_create("device-export", MFD_CLOEXEC);
    Record* record = file < 0 || ftruncate(file, sizeof(Record)) ? nullptr : map_record(file);
    if (!record) throw Failure{kNoMemory, "out of memory"};
    new (record)
        Record{++serial, memory->file, memory->device, offset, nbytes, flags == kAnyPid, true, {}, {}};
    // Padded, so that a key cut short does not open.
    snprintf(key, key_nbytes, "%d:%d:%0*d", host_pid(), file,
             int(kKeyNbytes) - 1 - snprintf(nullptr, 0, "%d:%d:", host_pid(), file), serial);
    exports[key] = {record, file, memory};
    ++memory->exports;
    ++state().gauges["exports"];
  });
}

EXPORT int aclrtIpcMemSetImportPid(const char* key, int32_t* pids, size_t count) {
  return call(__func__, [&](Lock&) {
    current_device();
    insist(exports.count(key), "unknown key");
    auto& allowed = exports[key].record->allowed;
    for (size_t i = 0; i < count; ++i) {
      insist(pids[i] > kBarePidOffset, "pid not from aclrtDeviceGetBareTgid");
      if (!std::count(allowed, allowed + 64, pids[i]) && !replace_one(allowed, 0, pids[i]))
        throw Failure{kDriverFault, "too many importers"};
    }
  });
}

EXPORT int aclrtIpcMemImportByKey(void** address, const char* key, uint64_t flags) {
  return call(__func__, [&](Lock&) {
    int device = current_device();
    if (!imports.count(key)) imports.emplace(key, open_import(key));
    Import& import = imports.at(key);
    ++import.count;
    ++state().gauges["imports"];
    if (int owner = import.memory->device; owner != device) {
      if (state().settings["no_peer_access"]) {
        close_import(key);
        throw Failure{kUnsupported, "the devices are not connected"};
      }
      if (flags == kWithPeerAccess) state().reaches[device][owner] = true;
    }
    *address = import.memory->address;
  });
}

EXPORT int aclrtIpcMemClose(const char* key) {
  return call(__func__, [&](Lock&) {
    current_device();
    insist(imports.count(key) || exports.count(key), "unknown key");
    imports.count(key) ? close_import(key) : close_export(key);
  });
}

}  // namespace standin
