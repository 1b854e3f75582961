#include "device/cuda/vmm.h"

#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "core/segment.h"
#include "device/cuda/driver.h"

namespace kvflow::cuda::vmm {
namespace {

// The same on every architecture. Older headers lack their names.
constexpr long kPidfdOpen = 434, kPidfdGetfd = 438;

struct Exporter {
  int64_t pid;
  // Pids and descriptors are reused, and mean something else in another container. So the exporter also holds
  // an empty file with a random name, and closes that first.
  int64_t witness_fd;
  uint64_t witness;
};

struct Part {
  int64_t fd;
  uint64_t nbytes;
};

// By witness, which is the first of them.
auto& exported = *new std::map<uint64_t, std::vector<Fd>>;

std::string label(uint64_t witness) { return "cuda-export-" + std::to_string(witness); }

// The driver's name for physical memory. Mappings and descriptors hold the memory by themselves.
struct PhysicalHandle {
  ~PhysicalHandle() {
    if (value) library().cuMemRelease(value);
  }

  uint64_t value = 0;
};

Fd export_mapping(uint64_t address) {
  const char* const doing = "exporting device memory";
  PhysicalHandle handle;
  int fd = -1;
  check(library().cuMemRetainAllocationHandle(&handle.value, reinterpret_cast<void*>(address)), doing);
  check(library().cuMemExportToShareableHandle(&fd, handle.value, kFileDescriptor, 0), doing);
  Fd file(fd, doing);
  // A cache has thousands of mappings, and the program needs descriptors too.
  if (rlimit limit{}; getrlimit(RLIMIT_NOFILE, &limit) == 0 && static_cast<rlim_t>(fd) > limit.rlim_cur / 2)
    throw Failure(Code::kCapacity, "its mappings would take over half of the descriptors; raise `ulimit -n`");
  return file;
}

class TheirFiles {
 public:
  explicit TheirFiles(const Exporter& exporter)
      : exporter_(exporter), process_(taken(syscall(kPidfdOpen, exporter.pid, 0))) {}

  Fd take(int64_t fd) const { return taken(syscall(kPidfdGetfd, process_.get(), fd, 0)); }

  void check_still_exported() const {
    if (name_of(take(exporter_.witness_fd)) != "/memfd:" + label(exporter_.witness) + " (deleted)")
      throw Failure(Code::kDevice, "its exporter is gone, or in another pid namespace");
  }

 private:
  static Fd taken(long fd) {
    const char* const doing = "taking the exporter's descriptor with pidfd_getfd";
    if (fd < 0) throw system_failure(Code::kDevice, doing);
    return {static_cast<int>(fd), doing};
  }

  const Exporter exporter_;
  const Fd process_;
};

void unmap(uint64_t address, uint64_t nbytes, const std::vector<Part>& parts, uint64_t mapped_nbytes) {
  uint64_t offset = 0;
  for (auto part = parts.begin(); offset < mapped_nbytes; offset += part++->nbytes)
    library().cuMemUnmap(address + offset, part->nbytes);
  library().cuMemAddressFree(address, nbytes);
}

}  // namespace

void export_range(Range range, Buffer& out) {
  const uint64_t witness = random_word();
  std::vector<Fd> files;
  files.emplace_back(memfd_create(label(witness).c_str(), MFD_CLOEXEC), "exporting device memory");
  std::vector<Part> parts;
  for (uint64_t at = range.begin; at < range.end; at += parts.back().nbytes) {
    files.push_back(export_mapping(at));
    parts.push_back({files.back().get(), mapping_at(at).end - at});
  }
  out.put(Exporter{getpid(), files.front().get(), witness}).put_array(parts);
  exported.emplace(witness, std::move(files));
}

void close_export(Reader& in) {
  auto files = exported.extract(in.get<Exporter>().witness);
  files.mapped().front().close();
}

uint64_t import_range(Reader& in, uint64_t nbytes, int index) {
  const char* const doing = "importing device memory";
  const TheirFiles files(in.get<Exporter>());
  const auto parts = in.get_array<Part>();
  unsigned __int128 total = 0;
  for (const Part& part : parts) total += part.nbytes;
  if (total != nbytes) throw malformed("mappings that do not fill their range");
  files.check_still_exported();
  uint64_t address = 0, mapped_nbytes = 0;
  check(library().cuMemAddressReserve(&address, nbytes, 0, 0, 0), doing);
  try {
    for (const Part& part : parts) {
      const Fd file = files.take(part.fd);
      void* const as_pointer = reinterpret_cast<void*>(intptr_t{file.get()});
      PhysicalHandle handle;
      check(library().cuMemImportFromShareableHandle(&handle.value, as_pointer, kFileDescriptor), doing);
      check(library().cuMemMap(address + mapped_nbytes, part.nbytes, 0, handle.value, 0), doing);
      mapped_nbytes += part.nbytes;
    }
    files.check_still_exported();
    const MappingAccess access{kOnDevice, index, kMapReadable};
    check(library().cuMemSetAccess(address, nbytes, &access, 1), doing);
  } catch (...) {
    unmap(address, nbytes, parts, mapped_nbytes);
    throw;
  }
  return address;
}

void close_import(Reader& in, uint64_t address, uint64_t nbytes) {
  in.get<Exporter>();
  unmap(address, nbytes, in.get_array<Part>(), nbytes);
}

}  // namespace kvflow::cuda::vmm
