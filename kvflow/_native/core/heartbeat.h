// A thread that writes prepared messages to a socket, one at each interval, whatever Python is doing.
#pragma once

#include <condition_variable>
#include <deque>
#include <string>
#include <thread>

#include "core/clock.h"
#include "core/counted.h"
#include "core/fd.h"
#include "core/tls.h"

namespace kvflow {

class Heartbeat : Counted {
 public:
  // Works on a duplicate of `socket`, to which nobody else may write. With `discard_replies` it also reads.
  // With `tls` it seals what it writes.
  Heartbeat(int socket, std::shared_ptr<Tls> tls, Seconds interval, bool discard_replies);
  ~Heartbeat();

  // Adds a beat after those that are queued. Each is written once.
  void queue(std::string beat);
  size_t queued();
  // Writes a message between two beats, and never waits.
  void send(const std::string& message);
  // Whether the connection was found to have ended. Nothing is written from then on.
  bool broken();

 private:
  void run();
  void write(std::string_view message);
  void flush();
  void discard();
  void fail();

  const Fd socket_;
  const std::shared_ptr<Tls> tls_;
  const Seconds interval_;
  const bool discard_replies_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::string> beats_;
  Buffer unsent_;
  bool broken_ = false;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace kvflow
