// What native code tells the event loop, behind one eventfd.
#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "core/clock.h"
#include "core/poller.h"
#include "core/status.h"

namespace kvflow {

class Completion;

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
    kWarned,
  };

  Kind kind = Kind::kPending;
  uint64_t id = 0;  // Of the operation, the query or the layer; or how many blocks have expired.
  uint64_t link = 0;
  Status status;
  std::string payload;
  uint64_t nbytes = 0;
  Seconds seconds = 0;
  std::string transport;
  std::shared_ptr<Completion> completion;  // Of a pending operation.
};

// Has its own lock, so that the loop never waits behind the protocol to collect.
class Events {
 public:
  int fd() const { return wakeup_.fd(); }

  void post(Event::Kind kind, uint64_t link, uint64_t id, std::string_view payload, Status status = {}) {
    Event event{kind, id, link, std::move(status), std::string(payload), 0, 0, {}, nullptr};
    bool first;
    {
      std::lock_guard lock(mutex_);
      first = queue_.empty();
      queue_.push_back(std::move(event));
    }
    if (first) wakeup_.signal();
  }

  // Bounded, since peers that time out and ask again would pile queries up behind a blocked loop.
  void post_query(uint64_t link, uint64_t id, std::string_view payload) {
    {
      std::lock_guard lock(mutex_);
      if (queries_ == kMaxQueries || query_nbytes_ + payload.size() > kMaxQueryNbytes) {
        throw Failure(Code::kCapacity,
                      "its event loop is blocked, and 65,536 look-ups or 128 MiB wait for it");
      }
      ++queries_;
      query_nbytes_ += payload.size();
    }
    post(Event::Kind::kQuery, link, id, payload);
  }

  std::vector<Event> take() {
    wakeup_.clear();
    std::lock_guard lock(mutex_);
    queries_ = query_nbytes_ = 0;
    return std::exchange(queue_, {});
  }

 private:
  static constexpr size_t kMaxQueries = 65536, kMaxQueryNbytes = 128 << 20;

  EventFd wakeup_;
  std::mutex mutex_;
  std::vector<Event> queue_;
  size_t queries_ = 0, query_nbytes_ = 0;
};

}  // namespace kvflow
