// Our pushes that were aborted, until the peer confirms that it has stopped writing for them.
#pragma once

#include <unordered_map>

#include "core/runtime.h"

namespace kvflow {

class Link;

class Aborts {
 public:
  explicit Aborts(Link& link);

  // The peer has just been told. `over` is called once: when it confirms, or has been silent for the grace.
  void add(uint64_t id, std::function<void()> over);
  // Gives whether `id` was one of them.
  bool confirm(uint64_t id);
  // The connection has closed, so no confirmation can come.
  void clear();
  // The peer has sent something.
  void heard() { heard_tick_ = tick_ + 1; }

  // Whether the peer may still write for one of them, even if its caller has stopped waiting.
  bool unconfirmed() const { return !aborts_.empty(); }
  // Whether a caller still waits for one of them.
  bool awaited() const { return awaited_ > 0; }

 private:
  struct Abort {
    uint64_t frame_end;  // Where the abort's END frame ends in the link's stream.
    uint64_t delivered;  // How much of the stream had been delivered at `moved_tick`.
    uint64_t first_tick, moved_tick;
    std::function<void()> over;
  };

  void tick_soon();
  void tick();
  void end(Abort& abort);

  Link& link_;
  std::unordered_map<uint64_t, Abort> aborts_;
  size_t awaited_ = 0;
  // Time is counted in ticks, so that a pause of this process does not count as the peer's silence.
  uint64_t tick_ = 0, heard_tick_ = 0;
  Timer timer_;
  std::optional<PendingWork> pending_;  // Keeps the engine's threads running while one is awaited.
};

}  // namespace kvflow
