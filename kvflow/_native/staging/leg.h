// A move that is one step of a larger move's slice.
#pragma once

#include "core/mover.h"

namespace kvflow {

class Leg final : public Move, public std::enable_shared_from_this<Leg> {
 public:
  using Done = std::function<void(const Status&)>;

  Leg(Runtime& runtime, End from, End to) : runtime_(runtime) {
    src = std::move(from);
    dst = std::move(to);
  }

  // `done` is called once, after the last write, and never from inside this call or `stop`.
  void start(Mover& mover, Done done) {
    done_ = [keep = shared_from_this(), done = std::move(done)](const Status& status) { done(status); };
    mover.start(*this);
  }

 private:
  void moved(const Status& status) override {
    runtime_.monitor.defer([done = std::exchange(done_, nullptr), status] { done(status); });
  }

  Runtime& runtime_;
  Done done_;
};

}  // namespace kvflow
