// What each of an offer's readers has done.
#pragma once

#include <map>
#include <set>

#include "core/wire.h"

namespace kvflow {

struct Seat {
  uint32_t index = 0, count = 1;

  static Seat decode(Reader& in) {
    const auto seat = in.get<Seat>();
    if (seat.index >= seat.count) throw malformed("an impossible reader");
    return seat;
  }
  bool operator<(const Seat& other) const {
    return std::pair(count, index) < std::pair(other.count, other.index);
  }
};

// The worst verdict is the offer's outcome.
enum class Verdict : uint8_t { kDeclined, kFetched, kFailed };

// Readers need not agree on their count: a scheduler's (0, 1) speaks for all of its workers.
class Readers {
 public:
  // False if this seat has been taken, or everyone has been heard.
  bool seat(Seat seat) { return !all_heard_ && taken_.insert(seat).second; }

  void hear(Seat seat, Verdict verdict) {
    worst_ = std::max(worst_, verdict);
    all_heard_ |= ++heard_[seat.count] == seat.count;
  }

  // Changes nothing for a reader that is reading, or has been heard.
  void waive(Seat waived, Verdict verdict) {
    if (seat(waived)) hear(waived, verdict);
  }

  bool any_heard() const { return !heard_.empty(); }
  bool all_heard() const { return all_heard_; }
  Verdict worst() const { return worst_; }

 private:
  std::set<Seat> taken_;
  std::map<uint32_t, uint32_t> heard_;
  Verdict worst_ = Verdict::kDeclined;
  bool all_heard_ = false;
};

}  // namespace kvflow
