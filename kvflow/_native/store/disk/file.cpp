#include "store/disk/file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "core/status.h"

namespace kvflow::store::disk {

File::File(int fd, const std::string& doing) : File() {
  if (fd < 0) throw system_failure(Code::kInvalid, doing.c_str());
  fd_ = fd;
  closed_at_fork_ = std::make_unique<ClosedAtFork>(std::vector{fd});
}

File& File::operator=(File&& other) noexcept {
  std::swap(fd_, other.fd_);
  std::swap(direct_, other.direct_);
  std::swap(closed_at_fork_, other.closed_at_fork_);
  return *this;
}

File::~File() {
  closed_at_fork_.reset();
  if (fd_ >= 0) close(fd_);
}

void File::use_direct_io() { direct_ = fcntl(fd_, F_SETFL, O_DIRECT) == 0; }

// Some file systems accept O_DIRECT, and then refuse our alignment.
bool File::should_retry() {
  return errno == EINTR || (errno == EINVAL && std::exchange(direct_, false) && fcntl(fd_, F_SETFL, 0) == 0);
}

size_t File::read(char* into, size_t nbytes, uint64_t offset) {
  size_t done = 0;
  while (done < nbytes) {
    const ssize_t count = pread(fd_, into + done, nbytes - done, offset + done);
    if (count == 0) break;
    if (count > 0) done += count;
    if (count < 0 && !should_retry()) throw system_failure(Code::kInvalid, "reading");
  }
  return done;
}

std::string File::read_start(uint64_t nbytes) {
  std::string bytes(nbytes, '\0');
  bytes.resize(read(bytes.data(), nbytes, 0));
  return bytes;
}

void File::write(std::string_view bytes, uint64_t offset) {
  for (size_t done = 0; done < bytes.size();) {
    const ssize_t count = pwrite(fd_, bytes.data() + done, bytes.size() - done, offset + done);
    if (count == 0) errno = ENOSPC;
    if (count > 0) done += count;
    if (count <= 0 && !should_retry()) throw system_failure(Code::kInvalid, "writing");
  }
}

void File::sync() {
  if (fdatasync(fd_) != 0) throw system_failure(Code::kInvalid, "syncing");
}

AlignedBuffer::AlignedBuffer(size_t nbytes) : nbytes_(nbytes) {
  void* const mapped = mmap(nullptr, nbytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) throw system_failure(Code::kCapacity, "allocating a buffer for the disk");
  data_ = static_cast<char*>(mapped);
  // A fork during a direct read could leave the page that the disk fills to the child.
  madvise(data_, nbytes, MADV_DONTFORK);
  madvise(data_, nbytes, MADV_HUGEPAGE);
}

AlignedBuffer::~AlignedBuffer() { munmap(data_, nbytes_); }

}  // namespace kvflow::store::disk
