// Our pushes that were aborted, until the peer confirms that it has stopped writing for them.
#pragma once

#include <unordered_map>

#include "core/service.h"

namespace kvflow {

class Link;

class Aborts {
 public:
  explicit Aborts(Link& link) : link_(link) {}

  // The peer has just been told. `over` is called once: when it confirms, or has been silent for the grace.
  void add(uint64_t id, std::function<void()> over);
  // Gives whether `id` was one of them.
  bool confirm(uint64_t id);
  // The connection has closed, so no confirmation can come.
  void clear();

  // Whether the peer may still write for one of them, even one that is over here.
  bool unconfirmed() const { return !aborts_.empty(); }
  // Whether one of them is not over.
  bool awaited() const;

 private:
  struct Abort {
    explicit Abort(Runtime& runtime) : grace(runtime.reactor), chore(runtime) {}

    Seconds since = now();
    uint64_t told_at = 0;  // Where the news ends in the link's stream.
    std::function<void()> over;
    Timer grace;
    std::optional<Chore> chore;  // Keeps the engine's threads running until it is over.
  };

  void review(uint64_t id);
  static void end(Abort& abort);

  Link& link_;
  std::unordered_map<uint64_t, Abort> aborts_;
};

}  // namespace kvflow
