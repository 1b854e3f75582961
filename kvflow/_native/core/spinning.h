// Decides whether to busy-poll for a link's next frame, or to sleep until it comes.
#pragma once

#include <algorithm>

#include "core/clock.h"

namespace kvflow {

// A spin is wasted if the peer is far or silent. On a crowded core it is worse than sleeping: a sleeper is
// woken at once, but a spinner that has yielded waits for the kernel's next tick.
class Spinning {
 public:
  // Long enough for a sleeping peer to wake and answer. With less, each end would be asleep again before the
  // other's next frame came.
  static constexpr Seconds kMaxTime = 150e-6;

  bool pays(Seconds time) const { return time + kCredit > repaid_at_; }

  // Stops spinning for twenty times as long, so that at most a twentieth of the time is wasted.
  void wasted(Seconds seconds, Seconds time) {
    repaid_at_ = std::max(repaid_at_, time) + 20 * std::min(seconds, kCredit / 10);
  }

  // How long to spin before yielding again. A slow yield means that another thread, perhaps the peer, wants
  // this core, so the spinner then yields after every look.
  Seconds between_yields(Seconds time) const { return time - yielded_at_ < 4e-6 ? 10e-6 : 0; }
  void yielding(Seconds time) { yielded_at_ = time; }

 private:
  static constexpr Seconds kCredit = 0.1;

  Seconds repaid_at_ = 0, yielded_at_ = 0;
};

}  // namespace kvflow
