// How slices are laid on a lane's socket. docs/protocol.md has the format.
#pragma once

#include "core/mover.h"
#include "core/socket.h"

namespace kvflow {

class Framing {
 public:
  // A slice starts with one byte, which says whether its bytes follow or its source has let go.
  struct Progress {
    uint64_t offset, left;
    bool announced = false, withheld = false;
  };

  explicit Framing(Workers& workers) : workers_(workers) {}
  virtual ~Framing() = default;

  // These move what the socket allows, without the lock, and give whether the slice is whole. With no `src`
  // the rest is padding, and with no `dst` it is discarded.
  bool send(Socket& socket, Progress& progress, const End* src);
  bool receive(Socket& socket, Progress& progress, const End* dst);

  // Called under the lock, around `send`.
  virtual void before_sending() {}
  virtual void after_sending() {}

 private:
  virtual void begin_sending(uint8_t /*follows*/) {}
  virtual void begin_receiving(uint8_t /*follows*/) {}
  // Each moves up to `limit` bytes, and gives 0 rather than wait.
  virtual size_t send_some(Socket& socket, const End* src, uint64_t offset, size_t limit) = 0;
  virtual size_t receive_some(Socket& socket, const End* dst, uint64_t offset, size_t limit) = 0;
  // Called after the last byte, until they give true.
  virtual bool finish_sending(Socket& socket) = 0;
  virtual bool finish_receiving(Socket&) { return true; }

  template <class Step>
  bool move_bytes(Progress& progress, Step step);

  Workers& workers_;
};

}  // namespace kvflow
