// File descriptors that a forked child closes. If it kept them, peers would not see its parent die.
#pragma once

#include <mutex>
#include <utility>
#include <vector>

namespace kvflow {

// Grows by one in each forked child. A child must not use or close what its parent made.
int fork_generation();

// Guards process-wide tables, and is never held across a fork.
std::mutex& process_mutex();

class Fd {
 public:
  Fd() = default;
  // Takes the result of a system call, and throws what errno says if that is -1.
  Fd(int fd, const char* doing);
  Fd(Fd&& other) noexcept { *this = std::move(other); }
  Fd& operator=(Fd&& other) noexcept;
  ~Fd() { close(); }

  int get() const { return fd_; }
  explicit operator bool() const { return fd_ >= 0; }
  void close();

 private:
  int fd_ = -1;
  int generation_ = 0;
};

// Has a forked child close descriptors that a library owns.
class ClosedAtFork {
 public:
  explicit ClosedAtFork(std::vector<int> fds);
  ~ClosedAtFork();
  ClosedAtFork(const ClosedAtFork&) = delete;

 private:
  std::vector<int> fds_;
};

}  // namespace kvflow
