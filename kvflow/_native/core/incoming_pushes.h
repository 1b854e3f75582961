// The receiver's half of aborting a push. A sender waits only so long for a silent peer, and then reuses its
// source. So while a push is open this end is never silent, and it reads the link before it writes for one.
#pragma once

#include <unordered_set>

#include "core/runtime.h"

namespace kvflow {

class Link;

class IncomingPushes {
 public:
  explicit IncomingPushes(Link& link);

  // A push is open from its request until its END is sent.
  void opened(uint64_t id);
  void answered(uint64_t id) { open_.erase(id); }
  // Answers a push that its sender aborted, and for which nothing is written any more.
  void confirm_abort(uint64_t id, const Status& why);

  // Reads the link's channel, and gives how many bytes came. The caller handles the frames.
  size_t read();
  // Throws if the last `read` saw the end of this push behind its request.
  void check_not_withdrawn(uint64_t id) const;
  // The connection has closed.
  void close();

 private:
  Seconds interval() const;
  // Goes on from a read that gave `fresh` bytes, and gives how many came in all.
  size_t catch_up(size_t fresh);
  void read_by(Seconds when);
  void beat_soon();

  Link& link_;
  std::unordered_set<uint64_t> open_, withdrawn_;
  Seconds emptied_at_ = 0;  // When no byte was left unread.
  bool read_scheduled_ = false, beat_scheduled_ = false;
  Timer beat_;
};

}  // namespace kvflow
