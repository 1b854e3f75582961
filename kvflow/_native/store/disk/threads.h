// What a folder's threads do. Each runs until the ledger has stopped, and does all I/O without its lock.
// Failed I/O is caught. The books cannot be left half done, so running out of memory in them aborts.
#pragma once

#include "core/status.h"
#include "store/disk/ledger.h"

namespace kvflow::store::disk {

constexpr size_t kWriteBufferNbytes = 4 << 20, kReadNbytes = 1 << 20;
// A read may begin and end within a block.
constexpr size_t kReadBufferNbytes = kReadNbytes + 2 * kBlockNbytes;

// Appends values, and then their entries.
void run_writer(Ledger& ledger, Volume& volume, char* buffer) noexcept;
// One of several that read values back.
void run_reader(Ledger& ledger, Volume& volume, char* buffer) noexcept;
// Erases entries, removes segments, keeps notes, and makes everything durable.
void run_syncer(Ledger& ledger, Volume& volume) noexcept;

// Removes the files of dropped segments. It needs the volume's `files_mutex`, and not the ledger's lock.
void remove_doomed(Ledger& ledger, Volume& volume);

// Runs `work` without the lock, and gives the failure that it threw, if any.
template <class Work>
Status unlocked(Lock& lock, Work&& work) {
  Status status;
  lock.unlock();
  try {
    work();
  } catch (const std::exception&) {
    status = current_failure();
  }
  lock.lock();
  return status;
}

// After a failure, drops the segment if its files are gone, and all segments if the folder is.
void drop_if_gone(Ledger& ledger, const std::shared_ptr<Segment>& segment, Lock& lock);

}  // namespace kvflow::store::disk
