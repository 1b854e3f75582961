// The latest removals that a node has heard of, for nodes that were away to catch up on.
//
// Times are by this host's clock, in seconds since 1970. Whoever passes removals to another host shifts them.
#pragma once

#include <deque>
#include <set>

#include "core/clock.h"
#include "core/wire.h"
#include "store/disk/disk.h"

namespace kvflow::store {

inline Seconds wall_time() {
  return std::chrono::duration<Seconds>(std::chrono::system_clock::now().time_since_epoch()).count();
}

// A removal of this family names the first bytes of labels. Mirrors store/removals.py.
constexpr uint64_t kLabelled = 2;

// One call's keys, in all formats of some families, or with none named, of all.
struct Removal {
  Seconds time = 0;
  uint64_t id = 0;
  std::vector<uint64_t> families;
  std::vector<Key> keys;

  void encode(Buffer& out) const { out.put(time).put(id).put_array(families).put_array(keys); }
  static Removal decode(Reader& in) {
    return {in.get<Seconds>(), in.get<uint64_t>(), in.get_array<uint64_t>(), in.get_array<Key>()};
  }
  // With about what it takes to keep it.
  size_t nbytes() const { return 160 + sizeof(uint64_t) * families.size() + sizeof(Key) * keys.size(); }
};

class Removals {
 public:
  const std::deque<Removal>& all() const { return removals_; }
  bool has(uint64_t id) const { return ids_.count(id) > 0; }
  // Removals from before this may have been forgotten.
  Seconds horizon() const { return horizon_; }
  // When the latest was made.
  Seconds heard() const { return std::max(newest_, horizon_); }

  void add(Removal removal) {
    if (!ids_.insert(removal.id).second) return;
    newest_ = std::max(newest_, removal.time);
    nbytes_ += removal.nbytes();
    removals_.push_back(std::move(removal));
    for (; nbytes_ > Disk::kNotesNbytes; removals_.pop_front()) {
      forget_before(removals_.front().time);
      nbytes_ -= removals_.front().nbytes();
      ids_.erase(removals_.front().id);
    }
  }

  void forget_before(Seconds time) { horizon_ = std::max(horizon_, time); }

 private:
  std::deque<Removal> removals_;
  std::set<uint64_t> ids_;
  size_t nbytes_ = 0;
  Seconds horizon_ = 0, newest_ = 0;
};

}  // namespace kvflow::store
