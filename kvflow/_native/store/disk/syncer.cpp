// A segment that cannot be erased from or synced is dropped. Trying again would prove nothing, since the
// kernel forgets a page that it failed to write.
#include <algorithm>

#include "store/disk/threads.h"

namespace kvflow::store::disk {
namespace {

class Syncer {
 public:
  Syncer(Ledger& ledger, Volume& volume) : ledger_(ledger), volume_(volume), lock_(ledger.mutex) {}

  void run() {
    for (bool last = false; !last;) {
      last = ledger_.stopped && std::all_of(ledger_.volumes.begin(), ledger_.volumes.end(),
                                            [](const Volume& volume) { return volume.writer_ended; });
      // The other folders' writers may yet replace values here, but one that hangs must not keep these back.
      if (volume_.writer_ended && volume_.sync_at != kNever && !volume_.uncertain) volume_.sync_at = 0;
      if (const Seconds due = ledger_.syncer_due(volume_); !last && due > now()) {
        wait_until(volume_.wake_syncer, lock_, volume_.syncer_sleeps_until = due);
        volume_.syncer_sleeps_until = 0;
        continue;
      }
      if (last || ledger_.must_sync(volume_) || volume_.sync_at <= now()) {
        sync();
      } else {
        erase(volume_.unsynced);
        remove(false);
      }
      ledger_.settle();
      keep_notes();
      ledger_.settle();
    }
  }

 private:
  template <class Work>
  void or_drop(const std::shared_ptr<Segment>& segment, Work&& work) {
    if (segment->dropped) return;
    const Status status = unlocked(lock_, work);
    if (status.ok() || segment->dropped) return;
    ledger_.fail(volume_, status.text);
    ledger_.drop(segment);
    drop_if_gone(ledger_, segment, lock_);
  }

  void erase(Unsynced& changes) {
    auto erasures = std::exchange(volume_.erasures, {});
    unlocked(lock_, [&] { std::sort(erasures.begin(), erasures.end()); });
    for (auto begin = erasures.begin(), end = begin; begin != erasures.end(); begin = end) {
      const auto& segment = begin->first;
      end = std::partition_point(begin, erasures.end(),
                                 [&](const auto& next) { return next.first == segment; });
      changes.indexes.insert(segment);
      or_drop(segment, [&] {
        File index = volume_.folder->open(segment->index());
        std::lock_guard files(volume_.files_mutex);
        for (auto at = begin; at != end; ++at)
          index.write({kErasure, sizeof kErasure}, at->second + kErasureOffset);
      });
    }
  }

  void sync() {
    Unsynced& changes = volume_.syncing = std::exchange(volume_.unsynced, {});
    volume_.sync_at = kNever;
    erase(changes);
    for (const auto& segment : changes.data)
      or_drop(segment, [&] { volume_.folder->open(segment->data()).sync(); });
    for (const auto& segment : changes.indexes) {
      or_drop(segment, [&] { volume_.folder->open(segment->index()).sync(); });
    }
    // This comes last, since it stands in for all that was skipped in dropped segments.
    remove(true);
    changes = {};
  }

  void remove(bool durably) {
    const Status status = unlocked(lock_, [&] {
      Lock files(volume_.files_mutex);
      remove_doomed(ledger_, volume_);
      if (!durably) return;
      folder_unsynced_ |= std::exchange(volume_.folder_changed, false);
      files.unlock();
      if (folder_unsynced_) volume_.folder->sync();
      folder_unsynced_ = false;
    });
    if (status.ok()) {
      if (durably) volume_.uncertain = false;
      return;
    }
    ledger_.fail(volume_, status.text);
    volume_.uncertain = true;
    volume_.sync_at = std::min(volume_.sync_at, volume_.retry_at);
  }

  void keep_notes() {
    std::vector<Note> notes = ledger_.begin_notes(volume_);
    if (notes.empty()) return;
    volume_.notes_nbytes = volume_.notes.footprint_with(notes);
    ledger_.make_room(volume_);
    remove(false);
    const Status status = unlocked(lock_, [&] { volume_.notes.append(notes); });
    volume_.notes_nbytes = volume_.notes.footprint();
    if (status.ok()) {
      notes.clear();
    } else {
      ledger_.fail(volume_, status.text);
    }
    ledger_.end_notes(std::move(notes));
  }

  Ledger& ledger_;
  Volume& volume_;
  Lock lock_;
  bool folder_unsynced_ = false;
};

}  // namespace

void run_syncer(Ledger& ledger, Volume& volume) noexcept { Syncer(ledger, volume).run(); }

void remove_doomed(Ledger& ledger, Volume& volume) {
  for (Lock lock(ledger.mutex); !volume.doomed.empty(); volume.doomed.pop_front()) {
    const uint64_t number = volume.doomed.front();
    lock.unlock();
    volume.folder_changed = true;
    volume.folder->remove({FileKind::kIndex, number});
    volume.folder->remove({FileKind::kData, number});
    lock.lock();
  }
}

void drop_if_gone(Ledger& ledger, const std::shared_ptr<Segment>& segment, Lock& lock) {
  const Folder& folder = *segment->volume.folder;
  bool vanished = false, lacking = false;
  unlocked(lock, [&] {
    vanished = folder.has_vanished();
    lacking = folder.lacks(segment->data());
  });
  if (lacking) ledger.drop(segment);
  if (vanished) ledger.drop_all(segment->volume);
}

}  // namespace kvflow::store::disk
