#include "core/fd.h"

#include <pthread.h>
#include <unistd.h>

#include <unordered_set>

#include "core/status.h"

namespace kvflow {
namespace {

struct Process {
  std::mutex mutex;
  std::unordered_set<int> open;
  int generation = 0;
};

// Never destroyed: threads may outlive static destructors.
Process& process() {
  static Process* const state = [] {
    pthread_atfork([] { process().mutex.lock(); }, [] { process().mutex.unlock(); },
                   [] {
                     for (int fd : process().open) ::close(fd);
                     process().open.clear();
                     ++process().generation;
                     process().mutex.unlock();
                   });
    return new Process;
  }();
  return *state;
}

}  // namespace

int fork_generation() { return process().generation; }

std::mutex& process_mutex() { return process().mutex; }

Fd::Fd(int fd, const char* doing) : fd_(fd) {
  if (fd < 0) {
    const bool exhausted = errno == EMFILE || errno == ENFILE || errno == ENOMEM;
    throw system_failure(exhausted ? Code::kCapacity : Code::kDenied, doing);
  }
  std::lock_guard lock(process_mutex());
  generation_ = fork_generation();
  process().open.insert(fd);
}

Fd& Fd::operator=(Fd&& other) noexcept {
  std::swap(fd_, other.fd_);
  std::swap(generation_, other.generation_);
  return *this;
}

void Fd::close() {
  const int fd = std::exchange(fd_, -1);
  if (fd < 0 || generation_ != fork_generation()) return;
  std::lock_guard lock(process_mutex());
  process().open.erase(fd);
  ::close(fd);
}

ClosedAtFork::ClosedAtFork(std::vector<int> fds) : fds_(std::move(fds)) {
  std::lock_guard lock(process_mutex());
  process().open.insert(fds_.begin(), fds_.end());
}

ClosedAtFork::~ClosedAtFork() {
  std::lock_guard lock(process_mutex());
  for (const int fd : fds_) process().open.erase(fd);
}

}  // namespace kvflow
