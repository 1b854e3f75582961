// What the caller and the threads share: which values there are, and what has become of them. It does no I/O.
#pragma once

#include "core/counted.h"
#include "core/poller.h"
#include "store/disk/volume.h"

namespace kvflow::store::disk {

using Lock = std::unique_lock<std::mutex>;

// Waits to be notified, or until `deadline`.
void wait_until(std::condition_variable& condition, Lock& lock, Seconds deadline);

// All methods need `mutex`. Whoever has changed anything calls `settle` before unlocking it.
class Ledger : Counted {
 public:
  Ledger(std::vector<std::unique_ptr<Folder>> folders, const Disk::Options& options);

  // Space, in space.cpp.
  bool has_room() const;
  // The same for the caller, who is then told once there is.
  bool ask_for_room();
  // When time alone will give the volume room.
  Seconds room_at(const Volume& volume) const { return std::max(volume.retry_at, rate_allows_at_); }
  Location write(std::shared_ptr<Write> write, Disk::Owner owner);
  std::shared_ptr<Segment> add_segment(Volume& volume, uint64_t number);
  void resize(Segment& segment, int64_t more_data, int64_t more_index);
  void close_segment(Volume& volume);
  void make_room(Volume& volume);
  bool is_old(Location location) const;
  uint64_t used_nbytes(const Volume& volume) const;

  // Values, in ledger.cpp.
  void read(Location location, Disk::Pieces destination);
  Location release(Location location);
  void erase(Location location, uint64_t sequence);
  // Ends the volume's oldest write.
  void end_write(Volume& volume, bool stored);
  void loaded(std::shared_ptr<Read> read) { loaded_.push_back(std::move(read)); }
  void lose(const std::shared_ptr<Segment>& segment, uint32_t slot);
  void drop(std::shared_ptr<Segment> segment);
  void drop_all(Volume& volume);
  void warn(Volume& volume, const std::string& cause);
  // Counts a failure to write, and leaves the volume alone for a while.
  void fail(Volume& volume, const std::string& cause);
  void worked(Volume& volume);
  Disk::News take_news();
  void stop();

  // Durability, in durability.cpp.
  void add_note(std::string text);
  uint64_t sync(bool writes);
  // Has the volume synced within a second.
  void sync_soon(Volume& volume);
  bool must_sync(const Volume& volume) const;
  // When the volume's syncer next has work.
  Seconds syncer_due(const Volume& volume) const;
  // Those whose erasures are durable. One volume at a time takes them, and gives back any that it failed
  // with.
  std::vector<Note> begin_notes(const Volume& volume);
  void end_notes(std::vector<Note> unwritten);
  // Ends the syncs that can end, and wakes whoever has news or work.
  void settle();

  uint64_t next_sequence() { return ++sequence; }

  mutable std::mutex mutex;
  std::deque<Volume> volumes;
  const uint64_t capacity, share;
  uint64_t sequence = 0;
  bool stopped = false;
  uint64_t written_nbytes = 0, read_nbytes = 0, write_errors = 0, read_errors = 0, checksum_errors = 0;
  EventFd news_fd;

 private:
  struct Sync {
    uint64_t sequence;
    bool writes;
  };

  static uint64_t key(Location location) { return uint64_t{location.segment} << 32 | location.slot; }
  std::shared_ptr<Segment> find(Location location) const;
  bool is_live(Location location) const;
  bool has_room(const Volume& volume, Seconds time) const;
  Volume& choose_volume();
  void begin_read(std::shared_ptr<Read> read);
  void end_read(Location location);
  void retire(const std::shared_ptr<Segment>& segment, uint32_t slot, Slot::State state, uint64_t sequence);
  void report_lost(Segment& segment, uint32_t slot, Disk::News& news);
  uint64_t first_unsynced_erasure() const;
  bool is_uncertain() const;
  bool has_ready_note() const;
  void end_syncs();
  void signal();

  const uint64_t write_rate_;
  Seconds rate_allows_at_ = 0;
  uint32_t last_id_ = 0;
  // A dropped segment stays here until its values have been reported.
  std::map<uint32_t, std::shared_ptr<Segment>> segments_;
  std::unordered_map<uint64_t, std::shared_ptr<Write>> writes_;
  std::unordered_map<uint64_t, std::shared_ptr<Read>> reads_;

  // Events are made only as they are taken, so that a release or an erasure cancels them at no cost.
  std::deque<std::shared_ptr<Read>> loaded_;
  std::deque<Location> lost_;
  std::deque<std::shared_ptr<Segment>> dropped_;
  uint32_t reported_slots_ = 0;  // Of the first dropped segment.
  std::vector<std::string> warnings_;
  bool signalled_ = false, had_room_ = true;

  std::deque<Sync> syncs_;
  uint64_t synced_ = 0, certain_ = 0;
  // Erasures and writes before these are being waited for.
  uint64_t awaited_erasures_ = 0, awaited_writes_ = 0;
  std::deque<Note> notes_;
  uint64_t notes_nbytes_ = 0, first_begun_note_ = kNone;
};

}  // namespace kvflow::store::disk
