// All that a node holds. It is opened before an engine serves it, since reading a disk's indexes takes time.
// From then until the node stops, it needs that engine's lock.
#pragma once

#include "core/counted.h"
#include "core/segment.h"
#include "store/removals.h"
#include "store/tier.h"

namespace kvflow::store {

class Storage : Counted {
 public:
  // With no folders, there is no disk.
  Storage(uint64_t capacity, const Disk::Options& disk);
  // It comes afterwards, since committing it takes long, and a folder may be refused.
  void set_memory(char* memory) {
    if (tier) tier->memory = memory;
  }

  // Keeps a removal that has been applied, on the disk too.
  void record(const Removal& removal);
  // Whether it may have missed removals. Those that it hears meanwhile say nothing about earlier ones.
  bool is_behind() const { return behind_; }
  void set_behind(bool behind);
  // It has applied every removal up to this time.
  Seconds current_until() const { return current_until_; }
  // Whether a value was here when something happened at `time`, as far as can be told.
  bool predates(Id id, Seconds time) const { return index[id].recovered || opened_ <= time; }

  // 0 with no disk.
  uint64_t identity() { return tier ? tier->disk().identity() : 0; }
  // Call it without the lock, once the node has stopped.
  void close(Seconds timeout) {
    if (tier) tier->disk().close(timeout);
  }

  Index index;
  std::optional<Tier> tier;
  Removals removals;

 private:
  // For removals that were made while a folder was left out.
  void apply_again(Seconds since);

  // A removal of nothing, which takes the node's state to its disk.
  void mark() { record({removals.heard(), random_word(), {}, {}}); }

  const Seconds opened_ = wall_time();
  bool behind_ = true;
  Seconds current_until_ = 0;
};

// Whether a format is of one of these families, or there are none.
inline bool is_among(const Format& format, const std::vector<uint64_t>& families) {
  return families.empty() || std::find(families.begin(), families.end(), format.family) != families.end();
}

}  // namespace kvflow::store
