// What is known of one folder: its segments, and the work that waits for its threads.
#pragma once

#include <condition_variable>
#include <set>
#include <unordered_map>

#include "store/disk/loan.h"
#include "store/disk/note_log.h"

namespace kvflow::store::disk {

using Location = Disk::Location;

// Writes, erasures, notes and syncs are numbered in one sequence. This stands for none of them.
constexpr uint64_t kNone = UINT64_MAX;

#pragma pack(push, 4)
struct Slot {
  // A lost value is gone once its event has been taken.
  enum State { kWriting, kStored, kLost, kGone };

  bool is_live() const { return state == kWriting || state == kStored; }

  Disk::Owner owner;
  uint32_t crc;
  uint32_t offset : kOffsetBits, state : 2;
  // The position in the index is 0 until the writer is about to append the entry.
  uint64_t nbytes : kNbytesBits, position : kPositionBits;
};
#pragma pack(pop)
static_assert(sizeof(Slot) == 20);

struct Volume;

struct Segment {
  Segment(Volume& volume, uint32_t id, uint64_t number) : volume(volume), id(id), number(number) {}

  FileName data() const { return {FileKind::kData, number}; }
  FileName index() const { return {FileKind::kIndex, number}; }
  uint64_t footprint() const { return round_up(data_nbytes) + round_up(index_nbytes); }

  Volume& volume;
  const uint32_t id;      // In locations.
  const uint64_t number;  // In the names of files.
  std::vector<Slot> slots;
  uint32_t live = 0;
  // These include what is promised to writes that are under way.
  uint64_t data_nbytes = 0, index_nbytes = 0;
  uint64_t appended_before = 0;
  bool dropped = false;
};

struct Write {
  Write(const Record& record, Disk::Pieces source)
      : entry{record}, source(std::move(source), record.nbytes) {}

  uint64_t cost() const { return entry.record.nbytes + Frames::nbytes_of(entry.record); }

  Entry entry;
  Loan source;
  std::shared_ptr<Segment> segment;
  Location location, replaces;
  // Only the writer uses these: how much of the data file it took, and whether that is the whole value.
  uint64_t taken_nbytes = 0;
  bool whole = false;
};

struct Read {
  Read(std::shared_ptr<Segment> segment, Location location, Disk::Pieces destination)
      : segment(std::move(segment)), location(location), destination(std::move(destination), slot().nbytes) {}

  const Slot& slot() const { return segment->slots[location.slot]; }

  const std::shared_ptr<Segment> segment;
  const Location location;
  Loan destination;
  uint64_t begun_nbytes = 0, done_nbytes = 0;
  uint32_t crc = 0;
};

// Changes that are not durable yet.
struct Unsynced {
  uint64_t first_write = kNone, first_erasure = kNone;
  std::set<std::shared_ptr<Segment>> data, indexes;
};

struct Volume {
  Volume(std::unique_ptr<Folder> opened, uint64_t share)
      : folder(std::move(opened)), notes(*folder, share / 8) {}

  const std::unique_ptr<Folder> folder;
  NoteLog notes;

  // Held while segments' files are made or removed, and while an index is written. So an erasure follows the
  // entry that it erases. It is taken before the ledger's lock, and never by a caller.
  std::mutex files_mutex;
  bool folder_changed = false;

  // The ledger's lock guards the rest.
  std::map<uint32_t, std::shared_ptr<Segment>> segments;
  std::shared_ptr<Segment> open;
  std::unordered_map<uint64_t, std::shared_ptr<const Format>> open_formats;
  uint64_t last_number = 0;
  uint64_t segments_nbytes = 0, notes_nbytes = 0, appended_nbytes = 0;

  std::deque<std::shared_ptr<Write>> writes;  // Each stays until it has ended.
  uint64_t writes_nbytes = 0;
  std::deque<std::shared_ptr<Read>> reads;
  std::vector<std::pair<std::shared_ptr<Segment>, uint32_t>> erasures;  // Positions in indexes.
  std::deque<uint64_t> doomed;                                          // Numbers of segments to remove.

  Unsynced unsynced, syncing;
  Seconds sync_at = kNever;
  // An erased value may still be on the disk, since removing its segment has failed.
  bool uncertain = false;

  Seconds failed_at = 0, working_since = 0, retry_at = 0, backoff = 0;
  bool warned = false;

  std::condition_variable wake_writer, wake_reader, wake_syncer;
  Seconds syncer_sleeps_until = 0;
  bool writer_ended = false;
};

}  // namespace kvflow::store::disk
