// Values in segment files, in one or more folders. docs/disk.md has the format.
//
// It has its own threads and lock, and belongs to no engine. One thread at a time calls it. Only the
// constructor and `close` wait for the disk, and no call takes time in proportion to what it holds.
//
// Bytes pass through its own buffers, so the caller can have its memory back at once, however slow the disk.
#pragma once

#include <sys/uio.h>

#include <functional>
#include <map>
#include <vector>

#include "core/clock.h"
#include "store/record.h"

namespace kvflow::store {

class Disk {
 public:
  struct Options {
    std::vector<std::string> folders;
    uint64_t capacity = 0;    // Of all files in all folders.
    uint64_t write_rate = 0;  // Bytes a second, or 0 for no bound.
  };

  // Where a value lies. The default is nowhere. None is used twice while the disk is open.
  struct Location {
    uint32_t segment = 0, slot = 0;

    explicit operator bool() const { return segment != 0; }
    bool operator==(const Location& other) const { return segment == other.segment && slot == other.slot; }
  };

  // The caller's own number for a value.
  using Owner = uint32_t;
  // A value's bytes, piece by piece.
  using Pieces = std::vector<iovec>;

  struct Event {
    enum class Kind : uint8_t {
      kLoaded,  // A `read` has filled its memory, and the checksum matched.
      kLost,    // The value is gone: its segment was dropped, or it could not be written or read back whole.
    };
    Kind kind;
    Owner owner;
    Location location;
  };

  struct News {
    std::vector<Event> events;
    // Every `sync` up to this number has ended. Those up to `certain` left no erased value on the disk.
    uint64_t synced = 0, certain = 0;
    // For the log: one when a folder starts to fail, and no more until it has worked for a while.
    std::vector<std::string> warnings;
  };

  // Locks the folders, and reads their indexes. `found` is given each value, oldest first, and names its
  // owner. Throws, with nothing changed, if a folder cannot be used.
  Disk(const Options& options, const std::function<Owner(const Record&, Location)>& found);
  // As `close`, with no wait.
  ~Disk();

  // The same each time that the same folders are opened. Never 0.
  uint64_t identity() const;
  // Of each folder.
  std::vector<uint64_t> identities() const;
  // Whether all that was found lay in these.
  bool found_only_in(const std::vector<uint64_t>& identities) const;
  // The notes that earlier runs gave to `erase`, oldest first: at least the last `kNotesNbytes` of them,
  // or about as many as fit in an eighth of one folder's share.
  std::vector<std::string> take_notes();
  static constexpr size_t kNotesNbytes = 8 << 20;

  // Readable when there is news, or `has_room` has become true.
  int fd() const;
  // At most a few thousand events. If there are more, `fd` stays readable.
  News take_news();

  // False while enough writes are under way, the rate has been reached, or every folder is failing.
  bool has_room() const;
  // Appends the value, dropping the oldest segments to make room. Gives nowhere for one that is too large.
  // `replaces` is erased once this is written, or has failed. Call `release` before `source` changes.
  Location write(const Record& record, Pieces source, Owner owner, Location replaces);
  // It may follow the `write` at once. It leads to one event for `location`, unless it is released first.
  void read(Location location, Pieces destination);
  // After this, the memory that `write` or `read` was given is not touched. It waits for at most one short
  // memory copy. Gives where the value lies. If it had not been copied yet, that is where it lay before, or
  // nowhere.
  Location release(Location location);
  // Whether it is in the older half of what the disk can hold, so that it should be written again if in use.
  bool is_old(Location location) const;

  // Releases the values, and takes them out of their indexes. There are no more events for them. A `note`
  // that is not empty is kept, but only once these erasures are durable.
  void erase(std::vector<Location> locations, std::string note = {});
  // Asks for all earlier erasures and notes to be made durable, and with `writes` all earlier writes too.
  // Gives a number for `News`, which counts from 1.
  uint64_t sync(bool writes);

  // "used_nbytes", "capacity_nbytes", "written_nbytes", "read_nbytes", and failures: "write_errors",
  // "read_errors" and "checksum_errors".
  std::map<std::string, uint64_t> stats() const;

  // Releases all memory, and drops the reads and the writes that have not begun. It never waits for the disk.
  void stop();
  // Stops, and waits up to `timeout` for the threads to finish and unlock the folders. A thread that the
  // disk holds for longer is left behind. Any thread may call it, once no other call can come.
  void close(Seconds timeout);

 private:
  class State;
  std::shared_ptr<State> state_;
};

}  // namespace kvflow::store
