#include "nic.h"

#include "../processes.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <utility>

namespace standin::fabric {
namespace {

constexpr auto kLateness = std::chrono::microseconds(300);
constexpr size_t kPieceNbytes = 300'000;

auto& posted = *new std::vector<std::shared_ptr<Read>>;
auto& abandoned = *new std::vector<std::shared_ptr<Read>>;

// The last piece first. False if the source's memory is gone.
bool land(const Read& read) {
  const int file = open_theirs(read.from.pid, read.from.file);
  struct stat facts{};
  bool whole = file >= 0 && fstat(file, &facts) == 0 && facts.st_ino == read.from.inode;
  for (size_t end = read.nbytes; whole && end > 0;) {
    const size_t nbytes = std::min(end, kPieceNbytes);
    end -= nbytes;
    whole = pread(file, read.into->bytes + read.offset + end, nbytes,
                  read.from.offset + read.from_offset + end) == ssize_t(nbytes);
  }
  if (file >= 0) close(file);
  return whole;
}

void serve() {
  pthread_setname_np(pthread_self(), "hixl-nic");
  const auto has_work = [] {
    return !posted.empty() && (!state().settings["reads_paused"] || state().settings["reads_to_pass"]);
  };
  Lock lock(state().mutex);
  while (true) {
    state().changed.wait(lock, has_work);
    lock.unlock();
    std::this_thread::sleep_for(kLateness);
    lock.lock();
    while (has_work()) {
      const auto read = std::move(posted.back());  // The newest first.
      posted.pop_back();
      spend("reads_to_pass");
      lock.unlock();
      const bool landed = land(*read);
      lock.lock();
      read->landed = landed;
    }
  }
}

}  // namespace

void post(const std::shared_ptr<Read>& read) {
  static std::once_flag started;
  std::call_once(started, [] { std::thread(serve).detach(); });
  ++read->into->unfinished_reads;
  ++state().gauges["open_reads"];
  ++state().gauges["reads"];
  if (!read->stuck) posted.push_back(read);
  state().changed.notify_all();
}

void finish(const Read& read) {
  --read.into->unfinished_reads;
  --state().gauges["open_reads"];
}

void abandon(const std::shared_ptr<Read>& read) {
  --state().gauges["open_reads"];
  if (std::exchange(read->into->abandoned, true)) return;
  ++state().gauges["abandoned_buffers"];
  abandoned.push_back(read);
}

// What lands is rubbish, since the source has long since put its buffer to other use.
EXPORT void standin_land_abandoned_reads() {
  Lock lock(state().mutex);
  for (const auto& read : abandoned) memset(read->into->bytes + read->offset, 0xEE, read->nbytes);
}

}  // namespace standin::fabric
