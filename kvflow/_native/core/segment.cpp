#include "core/segment.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <fstream>
#include <map>

namespace kvflow {
namespace {

constexpr size_t kMinAlignment = 2 << 20;

std::map<uint64_t, const Segment*>& segments_by_address() {
  static auto* const segments = new std::map<uint64_t, const Segment*>;
  return *segments;
}

size_t round_up(size_t nbytes, size_t unit) { return (nbytes + unit - 1) / unit * unit; }

size_t whole_pages(size_t nbytes) { return round_up(std::max<size_t>(nbytes, 1), getpagesize()); }

std::string label(uint64_t id) { return "kvflow-" + std::to_string(id); }

Fd sealed_file(uint64_t id, size_t nbytes) {
  Fd file(memfd_create(label(id).c_str(), MFD_CLOEXEC | MFD_ALLOW_SEALING), "creating shared memory");
  if (ftruncate(file.get(), nbytes) < 0 ||
      fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) < 0) {
    throw system_failure(Code::kCapacity, "sizing shared memory");
  }
  return file;
}

}  // namespace

size_t huge_page_nbytes() {
  static const size_t nbytes = [] {
    size_t stated = 0;
    std::ifstream("/sys/kernel/mm/transparent_hugepage/hpage_pmd_size") >> stated;
    // Where /sys is hidden: a huge page is what one page of 8-byte entries maps.
    const size_t page = getpagesize();
    return stated ? stated : page / 8 * page;
  }();
  return nbytes;
}

uint64_t random_word() {
  uint64_t word;
  if (getentropy(&word, sizeof word) < 0) throw system_failure(Code::kCapacity, "drawing a random number");
  return word | 1;
}

Mapping::Mapping(int fd, size_t nbytes, bool writable) : nbytes_(whole_pages(nbytes)) {
  const size_t alignment = nbytes_ >= huge_page_nbytes() ? huge_page_nbytes() : kMinAlignment;
  const size_t padded = nbytes_ + alignment;
  void* const area = mmap(nullptr, padded, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (area == MAP_FAILED) throw system_failure(Code::kCapacity, "mapping shared memory");
  char* const begin = static_cast<char*>(area);
  data_ = reinterpret_cast<char*>(round_up(reinterpret_cast<size_t>(area), alignment));
  const int protection = writable ? PROT_READ | PROT_WRITE : PROT_READ;
  if (mmap(data_, nbytes_, protection, MAP_SHARED | MAP_FIXED, fd, 0) == MAP_FAILED) {
    const Failure failure = system_failure(Code::kCapacity, "mapping shared memory");
    munmap(area, padded);
    throw failure;
  }
  if (data_ > begin) munmap(begin, data_ - begin);
  munmap(data_ + nbytes_, begin + padded - (data_ + nbytes_));
}

Mapping::~Mapping() { munmap(data_, nbytes_); }

std::unique_ptr<Mapping> Mapping::of_peer(PeerFiles& files, const SegmentName& name, bool writable) {
  const Fd file = files.take(name.fd, "/memfd:" + label(name.id) + " (deleted)", writable ? O_RDWR : O_RDONLY,
                             "opening a peer's shared memory");
  struct stat facts;
  if (!file || fstat(file.get(), &facts) < 0 || static_cast<uint64_t>(facts.st_size) != name.nbytes) {
    throw Failure(Code::kNotFound, "the peer's shared memory is gone");
  }
  return std::make_unique<Mapping>(file.get(), name.nbytes, writable);
}

Segment::Segment(size_t nbytes)
    : id_(random_word()),
      generation_(fork_generation()),
      file_(sealed_file(id_, whole_pages(nbytes))),
      mapping_(file_.get(), nbytes, true) {
  std::lock_guard lock(process_mutex());
  segments_by_address()[name().address] = this;
}

Segment::~Segment() {
  std::lock_guard lock(process_mutex());
  segments_by_address().erase(name().address);
}

SegmentName Segment::name() const {
  return {id_, reinterpret_cast<uint64_t>(data()), mapping_.nbytes(), file_.get()};
}

SegmentName Segment::containing(uint64_t begin, uint64_t end) {
  std::lock_guard lock(process_mutex());
  const auto after = segments_by_address().upper_bound(begin);
  if (after == segments_by_address().begin()) return {};
  const Segment& segment = *std::prev(after)->second;
  const SegmentName name = segment.name();
  const bool shareable = segment.generation_ == fork_generation();
  return shareable && end <= name.address + name.nbytes ? name : SegmentName{};
}

}  // namespace kvflow
