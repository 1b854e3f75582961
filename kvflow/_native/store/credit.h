// How much longer than a new key a key that has come back is kept.
//
// Time is counted in bytes stored: a tick is a 256th of the node's capacity. A value's rank is the tick of
// its last use, plus the credit if it has come back, and the lowest rank is evicted first.
#pragma once

#include "store/record.h"

namespace kvflow::store {

using Tick = int64_t;

class Credit {
 public:
  // What is kept with each value.
  struct History {
    Tick used : 63;
    bool returned : 1;
  };

  explicit Credit(uint64_t capacity) : tick_nbytes_(capacity / 256 + 1) {}

  Tick now() const { return stored_nbytes_ / tick_nbytes_; }
  Tick rank(History history) const { return history.used + (history.returned ? 512 : 0); }

  // A value is put. `key` is a hash of its key and format, and `keys` is how many values are in memory.
  History stored(uint64_t /* key */, uint64_t nbytes, size_t /* keys */) {
    stored_nbytes_ += nbytes;
    return {now(), false};
  }
  // A value is read back from the disk into memory, which also moves the clock. `used` is called too.
  void loaded(uint64_t nbytes) { stored_nbytes_ += nbytes; }
  // A value, in memory or on the disk, is looked up or read; or, if not `asked_for`, put again.
  void used(History& history, uint64_t /* nbytes */, bool asked_for) {
    history = {now(), history.returned || asked_for};
  }
  // A value leaves the node for lack of room.
  void evicted(uint64_t /* key */, History, uint64_t /* nbytes */) {}

  // Of its own tables.
  size_t nbytes() const { return 0; }

 private:
  uint64_t tick_nbytes_, stored_nbytes_ = 0;
};

}  // namespace kvflow::store
