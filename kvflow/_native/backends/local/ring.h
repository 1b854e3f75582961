// A Stream through shared memory, for a peer on this host.
#pragma once

#include "core/segment.h"
#include "core/socket.h"

namespace kvflow {

// Each end writes to its own ring and reads the other's. The socket only wakes a sleeper, and shows a death.
class RingStream : public Stream {
 public:
  static size_t segment_nbytes();

  RingStream(Poller& poller, Socket socket, std::unique_ptr<Segment> ours, std::unique_ptr<Mapping> theirs);
  ~RingStream() override;

  const char* transport() const override { return "local"; }
  void open(std::function<void()> ready) override;
  bool arm(bool reading, bool writing) override;
  size_t read(char* into, size_t capacity) override;
  size_t write(std::string_view bytes) override;
  bool hung_up() override;
  bool left() override;

 private:
  struct Ring;

  void wake_if(std::atomic<bool>& asleep);

  Poller& poller_;
  Socket socket_;
  std::unique_ptr<Segment> ours_;
  std::unique_ptr<Mapping> theirs_;
  Ring& out_;
  Ring& in_;
  Status socket_status_;
};

}  // namespace kvflow
