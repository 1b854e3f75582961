// Accepts peers' messages while the event loop is busy, up to a bound.
#pragma once

#include "core/events.h"

namespace kvflow {

class Mailbox {
 public:
  explicit Mailbox(Events& events) : events_(events) {}

  void deliver(uint64_t link, std::string_view message) {
    if (count_ == kMaxMessages || nbytes_ + message.size() > kMaxNbytes) {
      throw Failure(Code::kCapacity,
                    "its mailbox is full (65,536 messages or 32 MiB); it must call receive()");
    }
    ++count_;
    nbytes_ += message.size();
    events_.post(Event::Kind::kMessage, link, 0, message);
  }

  void collected(size_t nbytes) {
    --count_;
    nbytes_ -= nbytes;
  }

 private:
  static constexpr size_t kMaxMessages = 65536, kMaxNbytes = 32 << 20;

  Events& events_;
  size_t count_ = 0, nbytes_ = 0;
};

}  // namespace kvflow
