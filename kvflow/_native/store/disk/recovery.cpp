#include "store/disk/recovery.h"

#include <algorithm>

#include "store/disk/threads.h"

namespace kvflow::store::disk {
namespace {

// A file without its partner makes a segment with no values, which is then dropped like any other.
void add_segments(Ledger& ledger, Volume& volume) {
  Folder::Listing data = volume.folder->take_listing(FileKind::kData);
  Folder::Listing indexes = volume.folder->take_listing(FileKind::kIndex);
  for (const auto& [number, nbytes] : data) indexes.try_emplace(number, 0);
  for (const auto& [number, nbytes] : indexes) {
    const auto segment = ledger.add_segment(volume, volume.last_number = number);
    ledger.resize(*segment, data[number], nbytes);
  }
}

// One folder's values, oldest first, with one index in memory at a time.
class Scan {
 public:
  Scan(Ledger& ledger, Volume& volume) : ledger_(ledger), volume_(volume) { refill(); }

  uint64_t next_sequence() const { return has_ended() ? kNone : entries_[segment_->slots.size()].sequence; }
  bool has_ended() const { return !segment_; }

  void step(const Found& found) {
    const uint32_t slot = segment_->slots.size();
    const Entry& entry = entries_[slot];
    const Disk::Owner owner = found(entry.record, {segment_->id, slot});
    segment_->slots.push_back(
        {owner, entry.crc, entry.offset, Slot::kStored, entry.record.nbytes, entry.position});
    ledger_.sequence = std::max(ledger_.sequence, entry.sequence);
    if (++segment_->live == entries_.size()) refill();
  }

 private:
  void refill() {
    while (true) {
      const auto next = volume_.segments.upper_bound(segment_ ? segment_->id : 0);
      segment_ = next == volume_.segments.end() ? nullptr : next->second;
      if (!segment_) return;
      entries_ = read_index(*segment_);
      segment_->slots.reserve(entries_.size());
      if (!entries_.empty()) return;
      ledger_.drop(segment_);
    }
  }

  std::vector<Entry> read_index(const Segment& segment) {
    std::string bytes;
    if (segment.index_nbytes == 0) return {};
    const Status status = attempt([&] {
      File index = volume_.folder->open(segment.index());
      // A node that was killed may have left erasures that are not durable, and nobody will ask for them
      // again.
      index.sync();
      bytes = index.read_start(std::min(segment.index_nbytes, kMaxFramedNbytes));
    });
    if (!status.ok()) {
      ++ledger_.read_errors;
      ledger_.warn(volume_, status.text);
    }
    return parse_index(bytes, segment.number, segment.data_nbytes);
  }

  Ledger& ledger_;
  Volume& volume_;
  std::shared_ptr<Segment> segment_;
  std::vector<Entry> entries_;
};

}  // namespace

std::vector<std::string> recover(Ledger& ledger, const Found& found) {
  std::map<uint64_t, std::vector<std::string>> notes;
  std::vector<Scan> scans;
  for (Volume& volume : ledger.volumes) {
    for (Note& note : volume.notes.load()) {
      // A note whose writing failed may have been kept all the same, and then written again.
      auto& same = notes[note.sequence];
      if (std::find(same.begin(), same.end(), note.text) == same.end()) same.push_back(std::move(note.text));
    }
    volume.notes_nbytes = std::min(volume.notes.footprint(), volume.notes.limit());
    add_segments(ledger, volume);
    ledger.make_room(volume);
    scans.emplace_back(ledger, volume);
  }
  while (true) {
    Scan& oldest = *std::min_element(scans.begin(), scans.end(), [](const Scan& a, const Scan& b) {
      return std::pair(a.has_ended(), a.next_sequence()) < std::pair(b.has_ended(), b.next_sequence());
    });
    if (oldest.has_ended()) break;
    oldest.step(found);
  }
  for (Volume& volume : ledger.volumes) {
    // The syncer makes these removals durable, and those of a node that was killed. It retries any that fail.
    volume.folder_changed = true;
    volume.unsynced.first_erasure = 0;
    volume.sync_at = 0;
    attempt([&] {
      remove_doomed(ledger, volume);
      volume.notes.append({});
    });
    volume.notes_nbytes = volume.notes.footprint();
  }
  std::vector<std::string> texts;
  for (auto& [sequence, same] : notes) {
    ledger.sequence = std::max(ledger.sequence, sequence);
    std::move(same.begin(), same.end(), std::back_inserter(texts));
  }
  return texts;
}

}  // namespace kvflow::store::disk
