// How much longer than a new key a key that has come back is kept.
//
// Time is counted in bytes stored: a tick is a 256th of the node's capacity. A value's rank is the tick of
// its last use, plus the credit if it has come back, and the lowest rank is evicted first. `Reuse` proposes
// the credits, and they are withdrawn whenever they have cost more hits than they earned.
#pragma once

#include "store/ghosts.h"
#include "store/reuse.h"

namespace kvflow::store {

using Tick = int64_t;

class Credit {
 public:
  // What is kept with each value. Only this class makes one.
  struct History {
    uint64_t used : 62;  // Without the skipped ticks.
    uint64_t group : 2;
  };

  explicit Credit(uint64_t capacity);

  // The rank of a new key. It skips ahead when credits are withdrawn.
  Tick now() const { return ticks_ + skipped_; }
  Tick rank(History history) const {
    return history.used + skipped_ + kTicksPerEpoch * credits_[history.group];
  }

  // A value is put. `key` is a hash of its key and format, and `keys` is how many values are in memory.
  History stored(uint64_t key, uint64_t nbytes, size_t keys);
  // A value comes from another node, and brings its rank.
  History copied(Tick rank, uint64_t nbytes);
  // A value is read back from the disk into memory, which also moves the clock. `used` is called too.
  void loaded(uint64_t nbytes);
  // A value, in memory or on the disk, is looked up or read; or, if not `asked_for`, put again.
  void used(History& history, uint64_t nbytes, bool asked_for);
  // A value leaves the node for lack of room.
  void evicted(uint64_t key, History history);

  // For `stored` or `evicted`.
  void prefetch(uint64_t key) { ghosts_.prefetch(key); }
  // Of its own tables.
  size_t nbytes() const { return sizeof(reuse_) + ghosts_.nbytes(); }

 private:
  static constexpr int kTicksPerEpoch = 256 / kEpochsPerCapacity;

  uint64_t epoch() const { return ticks_ / kTicksPerEpoch; }
  Tick top_rank() const { return std::max(top_rank_, now() + kTicksPerEpoch * credits_.back()); }
  History begin_idle(int group, uint64_t nbytes);
  void end_idle(int group, uint64_t age, uint64_t nbytes);
  void advance(uint64_t nbytes);
  void choose_credits();
  void withdraw_credits();

  const uint64_t capacity_, tick_nbytes_;
  uint64_t stored_nbytes_ = 0, ticks_ = 0;
  Tick skipped_ = 0;
  Tick top_rank_ = 0;  // The highest that earlier credits could give.

  Ghosts ghosts_;
  Reuse reuse_;
  Reuse::Credits credits_;
  bool guessing_ = true;          // The credits are still the first guess.
  uint64_t returned_nbytes_ = 0;  // While guessing.
  // The bytes that LRU would have missed, less those that were missed, plus an allowance.
  double lead_nbytes_;

  // The latest run of ghosts among the keys being put. A lookup or an eviction means that another put
  // follows.
  int run_ = 0, run_group_ = 0;
};

}  // namespace kvflow::store
