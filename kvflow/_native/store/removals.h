// The latest removals that a node has heard of, for nodes that were away to catch up on.
//
// Times are by this host's clock, in seconds since 1970. Whoever passes removals to another host shifts them.
#pragma once

#include <algorithm>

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
};

// They lie end to end. As objects of their own, each would keep a page of the heap from being given back.
class Removals {
 public:
  const std::vector<uint64_t>& ids() const { return ids_; }
  bool has(uint64_t id) const { return std::find(ids_.begin(), ids_.end(), id) != ids_.end(); }
  // Removals from before this may have been forgotten.
  Seconds horizon() const { return horizon_; }
  // When the latest was made.
  Seconds heard() const { return std::max(newest_, horizon_); }

  // Shows `visit` each one's number, id and encoding, in the order that they were added.
  template <class Visit>
  void each(Visit&& visit) const {
    Reader in(log_);
    for (size_t at = 0; at < ids_.size(); ++at) visit(forgotten_ + at, ids_[at], in.get_text());
  }

  void add(const Removal& removal) {
    if (has(removal.id)) return;
    Buffer encoded;
    removal.encode(encoded);
    if (log_.empty()) log_.reserve(Disk::kNotesNbytes);  // Its pages are committed only as they are used.
    log_ += Buffer().put_text(encoded.view()).view();
    ids_.push_back(removal.id);
    newest_ = std::max(newest_, removal.time);
    if (is_over(1, ids_.size(), log_.size())) forget_oldest();
  }

  void forget_before(Seconds time) { horizon_ = std::max(horizon_, time); }

 private:
  // The count bounds what `has` takes.
  static bool is_over(double share, size_t count, size_t nbytes) {
    return count > share * 32768 || nbytes > share * Disk::kNotesNbytes;
  }

  // Many at a time, since the rest are moved.
  void forget_oldest() {
    size_t count = 0, nbytes = 0;
    for (Reader in(log_); is_over(0.875, ids_.size() - count, log_.size() - nbytes); ++count) {
      const std::string_view encoded = in.get_text();
      forget_before(Reader(encoded).get<Seconds>());
      nbytes += sizeof(uint32_t) + encoded.size();
    }
    ids_.erase(ids_.begin(), ids_.begin() + count);
    log_.erase(0, nbytes);
    forgotten_ += count;
  }

  std::string log_;
  std::vector<uint64_t> ids_;
  uint64_t forgotten_ = 0;
  Seconds horizon_ = 0, newest_ = 0;
};

}  // namespace kvflow::store
