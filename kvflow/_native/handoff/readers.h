// What each of an offer's readers has done.
#pragma once

#include <map>
#include <set>

#include "handoff/messages.h"

namespace kvflow {

// The worst verdict is the offer's outcome.
enum class Verdict : uint8_t { kDeclined, kFetched, kFailed };

// Readers need not agree on their count: a scheduler's (0, 1) stands for all of its workers.
class Readers {
 public:
  // False if this reader has come before, or every reader has finished.
  bool admit(ReaderId reader) { return !all_finished_ && admitted_.insert(reader).second; }

  void finish(ReaderId reader, Verdict verdict) {
    worst_ = std::max(worst_, verdict);
    all_finished_ |= ++finished_[reader.count] == reader.count;
  }

  // Changes nothing for a reader that is reading, or has finished.
  void waive(ReaderId reader, Verdict verdict) {
    if (admit(reader)) finish(reader, verdict);
  }

  bool any_finished() const { return !finished_.empty(); }
  bool all_finished() const { return all_finished_; }
  Verdict worst() const { return worst_; }

 private:
  std::set<ReaderId> admitted_;
  std::map<uint32_t, uint32_t> finished_;  // How many, by the count that they gave.
  Verdict worst_ = Verdict::kDeclined;
  bool all_finished_ = false;
};

}  // namespace kvflow
