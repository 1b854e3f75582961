// Work that is submitted, may be aborted, and ends exactly once.
#pragma once

#include <functional>
#include <memory>

#include "core/counted.h"
#include "core/runtime.h"

namespace kvflow {

class Operation : public std::enable_shared_from_this<Operation>, Counted {
 public:
  explicit Operation(Runtime& runtime) : runtime_(runtime), deadline_(runtime.reactor) {}
  virtual ~Operation() = default;

  // Settles the outcome, unless that is done. The end follows once no memory is touched any more.
  void conclude(const Status& status) noexcept {
    if (concluded_) return;
    const auto keep = shared_from_this();
    concluded_ = true;
    outcome.status = status;
    deadline_.clear();
    halt();
    end_if_still();
  }

  void cancel() {
    cancelled_ |= !concluded_;
    conclude({Code::kPeerLost, "the call was cancelled"});
  }

  void set_deadline(Seconds when, Seconds timeout) {
    if (concluded_) return;
    deadline_.set(when, [this, timeout] {
      char text[64];
      snprintf(text, sizeof text, "timed out after %g s", timeout);
      conclude({Code::kDeadline, text});
    });
  }

  bool concluded() const { return concluded_; }
  bool ended() const { return outcome.kind == Event::Kind::kEnded; }

  Event outcome;
  std::function<void(Operation&)> on_end;
  std::optional<Counters::Role> role;  // If it is a transfer.

 protected:
  // Stops the work as soon as it can.
  virtual void halt() {}
  // Whether a thread or a device may still touch memory for it. Call `end_if_still` when that stops.
  virtual bool busy() const { return false; }
  // Lets go of everything, just before the end is reported.
  virtual void release() {}

  void end_if_still() noexcept {
    if (!concluded_ || ended() || busy()) return;
    const auto keep = shared_from_this();
    outcome.kind = Event::Kind::kEnded;
    if (role) meter();
    release();
    if (on_end) on_end(*this);
  }

  Runtime& runtime_;

 private:
  // The core counts its own calls' successes, since it knows how long they took.
  void meter() {
    Counters& counters = *runtime_.counters;
    if (cancelled_) return counters.cancelled(*role);
    if (!outcome.status.ok()) return counters.failed(*role, outcome.status.code);
    if (*role >= Counters::Role::kServedPull) counters.served(*role, outcome.nbytes);
  }

  Timer deadline_;
  bool concluded_ = false, cancelled_ = false;
};

// An operation that ends only once `pass` has been called, even if it was cancelled or timed out before.
class Fence : public Operation {
 public:
  explicit Fence(Runtime& runtime, std::function<void()> hurry = nullptr)
      : Operation(runtime), hurry_(std::move(hurry)) {}

  void pass() {
    passed_ = true;
    conclude({});
    end_if_still();
  }

 private:
  void halt() override {
    if (hurry_ && !passed_) hurry_();
  }
  bool busy() const override { return !passed_; }

  std::function<void()> hurry_;
  bool passed_ = false;
};

}  // namespace kvflow
