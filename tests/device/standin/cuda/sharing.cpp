// Legacy IPC handles, and VMM: reserved ranges, physical memory, and its descriptors.
//
// Imported memory outlives its exporter here. NVIDIA does not promise that of a legacy import, so the setting
// `orphans_fault` makes reading one a fault.
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstring>

#include "../processes.h"
#include "cuda.h"

namespace standin::cuda {
namespace {

constexpr int kFileDescriptor = 1, kOnDevice = 1;
constexpr unsigned kWithPeerAccess = 1;

// The last page of a shareable file.
struct Trailer {
  int gpu, pid;
  size_t nbytes;
  Pids importers;
};

std::shared_ptr<Trailer> trailer_of(int file) {
  const off_t nbytes = lseek(file, 0, SEEK_END);
  void* const page =
      mmap(nullptr, kPageNbytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, nbytes - kPageNbytes);
  if (page == MAP_FAILED) throw Failure{kInvalidValue, "not device memory"};
  return {static_cast<Trailer*>(page), [](void* last) { munmap(last, kPageNbytes); }};
}

uint64_t inode_of(int file) {
  struct stat facts{};
  fstat(file, &facts);
  return facts.st_ino;
}

int duplicate(int file) {
  const int copy = fcntl(file, F_DUPFD_CLOEXEC, 0);
  if (copy < 0) throw Failure{kOutOfMemory, "out of descriptors"};
  return copy;
}

struct LegacyHandle {
  int pid, file;
  uint64_t inode;
  char unused[40];
  uint64_t inode_again;  // So that a handle cut short does not open.
};
static_assert(sizeof(LegacyHandle) == 64);

struct Import {
  std::shared_ptr<Allocation> memory;
  int gpu, count;
};

struct Physical {
  ~Physical() { close(file); }

  int file, gpu;
  size_t nbytes;
  bool exportable, imported;
};

struct Handle {
  std::shared_ptr<Physical> physical;
  int count;
};

struct Location {
  int type, id;
};

struct Properties {
  int type, handle_types;
  Location location;
};

struct Access {
  Location location;
  unsigned flags;
};

auto& imports = *new std::map<uint64_t, Import>;  // By inode.
auto& reservations = *new std::map<uint64_t, size_t>;
auto& handles = *new std::map<uint64_t, Handle>;
auto& mappings = *new std::map<uint64_t, std::shared_ptr<Physical>>;

uint64_t retain(const std::shared_ptr<Physical>& physical) {
  const auto handle = reinterpret_cast<uint64_t>(physical.get());
  handles[handle].physical = physical;
  ++handles[handle].count;
  ++state().gauges["handles"];
  return handle;
}

std::shared_ptr<Physical> physical_of(uint64_t handle) {
  insist(handles.count(handle), "unknown memory handle");
  return handles[handle].physical;
}

}  // namespace

int new_shareable_file(int gpu, size_t nbytes) {
  const int file = new_memory_file(nbytes + -nbytes % kPageNbytes + kPageNbytes);
  new (trailer_of(file).get()) Trailer{gpu, host_pid(), nbytes, {}};
  return file;
}

bool orphaned(const Allocation& memory) {
  return memory.kind == Allocation::kImported && state().settings["orphans_fault"] &&
         !alive(trailer_of(memory.file)->pid);
}

std::pair<uint64_t, size_t> reservation_at(uint64_t address) {
  const auto after = reservations.upper_bound(address);
  if (after == reservations.begin()) return {};
  const auto [begin, nbytes] = *std::prev(after);
  return address < begin + nbytes ? std::pair(begin, nbytes) : std::pair<uint64_t, size_t>();
}

EXPORT int cuMemFree_v2(uint64_t address) {
  return release_call("cuMemFree", [&](Lock&) {
    const auto memory = allocation(address);
    release(Vendor::kCuda, pointer(address), {Allocation::kPlain});
    if (any_alive(trailer_of(memory->file)->importers)) violate("exporter closed before its importer");
  });
}

EXPORT int cuIpcGetMemHandle(LegacyHandle* handle, uint64_t address) {
  return unsafe_call(__func__, [&](Lock&) {
    const auto memory = allocation(address);
    if (!memory || memory->kind != Allocation::kPlain) throw Failure{kInvalidValue, "not from cuMemAlloc"};
    insist(memory->address == pointer(address), "export from inside an allocation");
    insist(memory->device == current_gpu(), "memory of another context", kInvalidContext);
    *handle = {host_pid(), memory->file, inode_of(memory->file), {}, inode_of(memory->file)};
  });
}

EXPORT int cuIpcOpenMemHandle_v2(uint64_t* address, LegacyHandle handle, unsigned flags) {
  return unsafe_call("cuIpcOpenMemHandle", [&](Lock&) {
    insist(flags == kWithPeerAccess && handle.inode == handle.inode_again, "malformed handle or flags");
    insist(handle.pid != host_pid(), "import of this process's own handle", kInvalidContext);
    if (!imports.count(handle.inode)) {
      const int file = open_theirs(handle.pid, handle.file);
      const std::shared_ptr<void> closing(nullptr, [file](void*) { file < 0 || close(file); });
      if (file < 0 || inode_of(file) != handle.inode) throw Failure{kInvalidHandle, "the memory is gone"};
      const auto trailer = trailer_of(file);
      if (!connected(current_gpu(), trailer->gpu)) throw Failure{kNoPeerAccess, "not connected"};
      const auto memory =
          add_device_memory(Allocation::kImported, trailer->gpu, trailer->nbytes, duplicate(file));
      memory->access[current_gpu()] = kReadWrite;
      replace_one(trailer->importers, 0, host_pid());
      imports[handle.inode] = {memory, current_gpu(), 0};
    }
    Import& import = imports[handle.inode];
    insist(import.gpu == current_gpu(), "one handle opened in two contexts", kMapFailed);
    ++import.count;
    ++state().gauges["imports"];
    *address = uint64_t(import.memory->address);
  });
}

EXPORT int cuIpcCloseMemHandle(uint64_t address) {
  return release_call(__func__, [&](Lock&) {
    const auto memory = allocation(address);
    insist(memory && memory->kind == Allocation::kImported && memory->address == pointer(address),
           "closing what was not opened");
    const auto import = imports.find(inode_of(memory->file));
    insist(import->second.gpu == current_gpu(), "memory of another context", kInvalidContext);
    --state().gauges["imports"];
    if (--import->second.count) return;
    remove_allocation(*memory);
    replace_one(trailer_of(memory->file)->importers, host_pid(), 0);
    imports.erase(import);
  });
}

EXPORT int cuMemCreate(uint64_t* handle, size_t nbytes, const Properties* properties, uint64_t) {
  return unsafe_call(__func__, [&](Lock&) {
    insist(nbytes && nbytes % kHugePageNbytes == 0, "not a multiple of the granularity");
    const int gpu = gpu_with_ordinal(properties->location.id);
    const bool exportable = properties->handle_types & kFileDescriptor;
    *handle = retain(std::shared_ptr<Physical>(
        new Physical{new_shareable_file(gpu, nbytes), gpu, nbytes, exportable, false}));
  });
}

EXPORT int cuMemRetainAllocationHandle(uint64_t* handle, void* address) {
  return unsafe_call(__func__, [&](Lock&) {
    const auto memory = allocation(uint64_t(address));
    if (!memory || memory->kind != Allocation::kMapped) throw Failure{kInvalidValue, "not a mapping"};
    *handle = retain(mappings.at(uint64_t(memory->address)));
  });
}

EXPORT int cuMemRelease(uint64_t handle) {
  return release_call(__func__, [&](Lock&) {
    physical_of(handle);
    --state().gauges["handles"];
    if (--handles[handle].count == 0) handles.erase(handle);
  });
}

EXPORT int cuMemExportToShareableHandle(void* file, uint64_t handle, int type, uint64_t flags) {
  return unsafe_call(__func__, [&](Lock&) {
    insist(type == kFileDescriptor && flags == 0, "another type of handle, or flags");
    if (!physical_of(handle)->exportable) throw Failure{kInvalidValue, "it was not made to be exported"};
    *static_cast<int*>(file) = duplicate(physical_of(handle)->file);
  });
}

EXPORT int cuMemImportFromShareableHandle(uint64_t* handle, void* descriptor, int type) {
  return unsafe_call(__func__, [&](Lock&) {
    const auto file = reinterpret_cast<uintptr_t>(descriptor);
    insist(type == kFileDescriptor && file < INT32_MAX, "a descriptor is passed by value");
    const auto trailer = trailer_of(file);
    *handle = retain(
        std::shared_ptr<Physical>(new Physical{duplicate(file), trailer->gpu, trailer->nbytes, false, true}));
  });
}

EXPORT int cuMemAddressReserve(uint64_t* address, size_t nbytes, size_t alignment, uint64_t, uint64_t flags) {
  return unsafe_call(__func__, [&](Lock&) {
    insist(nbytes && nbytes % kHugePageNbytes == 0 && !alignment && !flags,
           "not a multiple of the granularity");
    void* const range = mmap(nullptr, nbytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (range == MAP_FAILED) throw Failure{kOutOfMemory, "out of addresses"};
    reservations[*address = uint64_t(range)] = nbytes;
    ++state().gauges["reservations"];
  });
}

EXPORT int cuMemAddressFree(uint64_t address, size_t nbytes) {
  return release_call(__func__, [&](Lock&) {
    insist(reservation_at(address) == std::pair(address, nbytes), "freeing what was not reserved");
    insist(mappings.lower_bound(address) == mappings.lower_bound(address + nbytes), "freed while mapped");
    munmap(pointer(address), nbytes);
    reservations.erase(address);
    --state().gauges["reservations"];
  });
}

EXPORT int cuMemMap(uint64_t address, size_t nbytes, size_t offset, uint64_t handle, uint64_t flags) {
  return unsafe_call(__func__, [&](Lock&) {
    const auto physical = physical_of(handle);
    const auto [begin, reserved] = reservation_at(address);
    insist(!offset && !flags && nbytes == physical->nbytes, "mapping a part of the memory");
    insist(address + nbytes <= begin + reserved && (address - begin) % kHugePageNbytes == 0 &&
               !allocation(address) && !allocation(address + nbytes - 1),
           "mapping outside a free, reserved range");
    add_device_memory(Allocation::kMapped, physical->gpu, nbytes, duplicate(physical->file), 0,
                      pointer(address));
    mappings[address] = physical;
    state().gauges["imports"] += physical->imported;
  });
}

EXPORT int cuMemUnmap(uint64_t address, size_t nbytes) {
  return release_call(__func__, [&](Lock&) {
    insist(mappings.count(address) && mappings[address]->nbytes == nbytes,
           "unmapping other than one mapping");
    state().gauges["imports"] -= mappings.extract(address).mapped()->imported;
    remove_allocation(*allocation(address));
  });
}

EXPORT int cuMemSetAccess(uint64_t address, size_t nbytes, const Access* access, size_t count) {
  return unsafe_call(__func__, [&](Lock&) {
    insist(count == 1 && access->location.type == kOnDevice, "access for other than one device");
    const int gpu = gpu_with_ordinal(access->location.id);
    for (uint64_t at = address; at < address + nbytes; at += mappings[at]->nbytes) {
      insist(mappings.count(at), "access to what is not whole mappings");
      if (!connected(gpu, mappings[at]->gpu)) throw Failure{kInvalidDevice, "not connected"};
      allocation(at)->access[gpu] = access->flags;
    }
  });
}

}  // namespace standin::cuda
