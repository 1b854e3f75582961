// What native code tells the event loop, behind one eventfd.
#pragma once

#include <mutex>
#include <vector>

#include "core/clock.h"
#include "core/poller.h"
#include "core/status.h"

namespace kvflow {

struct Event {
  enum class Kind : uint8_t {
    kPending,
    kEnded,
    kMessage,
    kQuery,
    kUnlinked,
    kLayer,
    kNotice,
    kFailed,
    kExpired,
  };

  Kind kind = Kind::kPending;
  uint64_t id = 0;  // Of the operation, the query or the layer; or how many blocks have expired.
  uint64_t link = 0;
  Status status;
  std::string payload;
  uint64_t nbytes = 0;
  Seconds seconds = 0;
  std::string transport;
};

// Has its own lock, so that the loop never waits behind the protocol to collect.
class Events {
 public:
  int fd() const { return bell_.fd(); }

  void post(Event event) {
    bool first;
    {
      std::lock_guard lock(mutex_);
      first = queue_.empty();
      queue_.push_back(std::move(event));
    }
    if (first) bell_.ring();
  }

  std::vector<Event> take() {
    bell_.answer();
    std::lock_guard lock(mutex_);
    return std::exchange(queue_, {});
  }

 private:
  Bell bell_;
  std::mutex mutex_;
  std::vector<Event> queue_;
};

}  // namespace kvflow
