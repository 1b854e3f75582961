// When a sync has ended, and when a note may be kept. A folder with nothing to make durable holds up neither.
#include <algorithm>

#include "store/disk/ledger.h"

namespace kvflow::store::disk {

void Ledger::add_note(std::string text) {
  Note note{awaited_erasures_ = next_sequence(), std::move(text)};
  if (Frames::nbytes_of(note) >= kMaxFrameNbytes) return;
  notes_nbytes_ += note.text.size();
  notes_.push_back(std::move(note));
  while (notes_nbytes_ - notes_.front().text.size() >= Disk::kNotesNbytes) {
    notes_nbytes_ -= notes_.front().text.size();
    notes_.pop_front();
  }
}

uint64_t Ledger::sync(bool writes) {
  awaited_erasures_ = next_sequence();
  if (writes) awaited_writes_ = sequence;
  syncs_.push_back({sequence, writes});
  return synced_ + syncs_.size();
}

void Ledger::sync_soon(Volume& volume) {
  if (volume.sync_at == kNever) volume.sync_at = now() + 1;
}

bool Ledger::must_sync(const Volume& volume) const {
  const bool has_awaited_writes =
      !volume.writes.empty() && volume.writes.front()->entry.sequence < awaited_writes_;
  return volume.unsynced.first_erasure < awaited_erasures_ ||
         (volume.unsynced.first_write < awaited_writes_ && !has_awaited_writes);
}

Seconds Ledger::syncer_due(const Volume& volume) const {
  if (!volume.erasures.empty() || (!volume.doomed.empty() && !volume.uncertain) || must_sync(volume))
    return 0;
  return std::min(volume.sync_at, has_ready_note() ? volume.retry_at : kNever);
}

uint64_t Ledger::first_unsynced_erasure() const {
  uint64_t first = kNone;
  for (const Volume& volume : volumes) {
    first = std::min({first, volume.unsynced.first_erasure, volume.syncing.first_erasure});
  }
  return first;
}

bool Ledger::is_uncertain() const {
  return std::any_of(volumes.begin(), volumes.end(), [](const Volume& volume) { return volume.uncertain; });
}

bool Ledger::has_ready_note() const {
  return !notes_.empty() && first_begun_note_ == kNone &&
         notes_.front().sequence < first_unsynced_erasure() && !is_uncertain();
}

std::vector<Note> Ledger::begin_notes(const Volume& volume) {
  if (!has_ready_note() || now() < volume.retry_at) return {};
  first_begun_note_ = notes_.front().sequence;
  std::vector<Note> ready;
  for (const uint64_t end = first_unsynced_erasure(); !notes_.empty() && notes_.front().sequence < end;) {
    notes_nbytes_ -= ready.emplace_back(std::move(notes_.front())).text.size();
    notes_.pop_front();
  }
  return ready;
}

void Ledger::end_notes(std::vector<Note> unwritten) {
  first_begun_note_ = kNone;
  for (; !unwritten.empty(); unwritten.pop_back()) {
    notes_nbytes_ += notes_.emplace_front(std::move(unwritten.back())).text.size();
  }
}

void Ledger::end_syncs() {
  if (syncs_.empty() && certain_ == synced_) return;
  const bool uncertain = is_uncertain();
  uint64_t first_change = std::min(first_unsynced_erasure(), first_begun_note_), first_write = kNone;
  for (const Volume& volume : volumes) {
    first_write = std::min({first_write, volume.unsynced.first_write, volume.syncing.first_write});
    if (!volume.writes.empty()) first_write = std::min(first_write, volume.writes.front()->entry.sequence);
    // A sync does not wait for a note that no folder can take now.
    if (notes_.empty() || uncertain || now() < volume.retry_at) continue;
    first_change = std::min(first_change, notes_.front().sequence);
  }
  const auto before = std::pair(synced_, certain_);
  for (; !syncs_.empty(); syncs_.pop_front(), ++synced_) {
    const Sync& sync = syncs_.front();
    if (first_change < sync.sequence || (sync.writes && first_write < sync.sequence)) break;
  }
  if (!uncertain) certain_ = synced_;
  if (before != std::pair(synced_, certain_)) signal();
}

}  // namespace kvflow::store::disk
