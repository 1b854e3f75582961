// Keeps a node's values on its disk as well, and loads them back into memory.
//
// Every value is written as soon as the disk has room. Eviction never waits for that: a value that has not
// been copied by then is lost.
#pragma once

#include <deque>
#include <unordered_set>

#include "store/index.h"

namespace kvflow::store {

class Tier final : Index::Below {
 public:
  // Fills `index` with what the folders hold.
  Tier(Index& index, const Disk::Options& options);

  Disk& disk() { return *disk_; }

  bool is_loading() const { return loading_nbytes_ > 0; }
  // Whether few enough loads are under way to start another.
  bool may_load() const;
  // Starts to load a value that lies on the disk alone. False if memory has too little room.
  bool load(Id id);
  // Gives up those that nobody waits for. A folder that has stalled would otherwise keep all others from
  // loading.
  void abandon_loads();

  // Hands the disk the values and the erasures that wait. Call it after each change to the index.
  // Gives whether it stopped short, and should be called again soon.
  bool advance();
  // Applies the disk's events to the index, and gives the rest of its news.
  Disk::News take_news();
  bool has_unwritten() const { return unwritten_nbytes_ > 0; }

  std::map<std::string, uint64_t> stats() const;

  char* memory = nullptr;  // Where the index's spans lie.

 private:
  void stored(Id id) override;
  void used(Id id) override;
  bool keeps(Id id) override;
  void removed(Id id) override;

  Disk::Owner found(const Record& record, Disk::Location location);
  Disk::Pieces pieces_of(Id id) const;
  void enqueue(Id id);
  void dequeue(Id id);
  bool may_rewrite(const Entry& entry) const;
  void rewrite(Id id);
  void end_load(Id id, bool keeps_memory = true);

  Index& index_;
  std::unordered_set<Id> loading_;
  std::deque<Id> queue_;  // Of values to write, and some that no longer wait.
  std::vector<Disk::Location> erased_;
  uint64_t unwritten_nbytes_ = 0, loading_nbytes_ = 0, skipped_nbytes_ = 0;
  // Values in use are written again before their segment is dropped, but never more bytes than are new.
  // Otherwise reads alone could keep the disk writing.
  uint64_t rewritable_nbytes_ = 0;
  const uint64_t max_rewritable_nbytes_;
  std::optional<Disk> disk_;
};

}  // namespace kvflow::store
