// One TCP connection that carries slices both ways, each way in the order they were asked for.
#pragma once

#include <deque>

#include "backends/tcp/framing.h"
#include "core/source.h"

namespace kvflow {

class Lane : public std::enable_shared_from_this<Lane>, Counted {
 public:
  struct Reports {
    std::function<void(const Slice&)> landed;
    std::function<void(const Status&)> failed;
  };

  Lane(Runtime& runtime, Socket socket, std::unique_ptr<Framing> framing, Reports reports);

  void open();
  void close();

  void expect(const Slice& slice);
  void supply(std::shared_ptr<Source> send, uint64_t offset, uint64_t nbytes);
  // Lets go of the move's slices. Their bytes are thrown away when they come.
  void fence(const Move& move);
  void hold_until_discarded(const std::shared_ptr<void>& token);

  size_t expected() const { return incoming_.size(); }
  int beat();

 private:
  using Progress = Framing::Progress;
  struct Incoming {
    Slice slice;  // Its move is null once fenced.
    Progress progress;
    std::vector<std::shared_ptr<void>> tokens = {};
  };
  struct Outgoing {
    std::shared_ptr<Source> send;
    Progress progress;
  };

  void arm();
  void work();
  void receive_some();
  void send_some();

  Runtime& runtime_;
  Socket socket_;
  std::unique_ptr<Framing> framing_;
  Reports reports_;
  std::deque<Incoming> incoming_;
  std::deque<Outgoing> outgoing_;
  // Slices that the source refused to send. Its END then fails the transfer, whose fence reports them.
  std::vector<Slice> withheld_;
  uint32_t armed_ = 0;
  bool working_ = false, closed_ = false;
  bool writing_memory_ = false, fenced_meanwhile_ = false;
  int silent_beats_ = 0;
};

}  // namespace kvflow
