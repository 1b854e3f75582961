// An open file, and memory that direct I/O can use.
#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "core/fd.h"

namespace kvflow::store::disk {

// Direct I/O is aligned to this, and a file is taken to occupy a whole number of them.
constexpr uint64_t kBlockNbytes = 4096;

constexpr uint64_t round_down(uint64_t nbytes) { return nbytes / kBlockNbytes * kBlockNbytes; }
constexpr uint64_t round_up(uint64_t nbytes) { return round_down(nbytes + kBlockNbytes - 1); }

// Not an `Fd`, which closes under a lock that the whole process shares: closing a file can wait for the disk.
class File {
 public:
  File() = default;
  // Takes the result of a system call, and throws what errno says if that is -1.
  File(int fd, const std::string& doing);
  File(File&& other) noexcept { *this = std::move(other); }
  File& operator=(File&& other) noexcept;
  ~File();

  int get() const { return fd_; }
  explicit operator bool() const { return fd_ >= 0; }

  // Bypasses the page cache from now on, if the file system can.
  void use_direct_io();
  // Gives fewer than `nbytes` only at the end of the file.
  size_t read(char* into, size_t nbytes, uint64_t offset);
  std::string read_start(uint64_t nbytes);
  void write(std::string_view bytes, uint64_t offset);
  void sync();

 private:
  bool should_retry();

  int fd_ = -1;
  bool direct_ = false;
  std::unique_ptr<ClosedAtFork> closed_at_fork_;
};

// It takes memory only once it is used.
class AlignedBuffer {
 public:
  explicit AlignedBuffer(size_t nbytes);
  ~AlignedBuffer();
  AlignedBuffer(const AlignedBuffer&) = delete;

  char* data() const { return data_; }

 private:
  size_t nbytes_;
  char* data_;
};

}  // namespace kvflow::store::disk
