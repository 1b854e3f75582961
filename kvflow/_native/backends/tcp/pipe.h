// Sends memory into a socket without copying it, by lending its pages through a pipe.
#pragma once

#include <memory>
#include <vector>

#include "core/socket.h"

namespace kvflow {

// The kernel may read spliced pages at any time until they are received. So a source knows that its memory is
// no longer needed only when the receiver says that it has the last byte.
class Pipe {
 public:
  static constexpr size_t kNbytes = 1 << 20;

  Pipe();

  bool empty() const { return held_ == 0; }
  // Takes what fits into an empty pipe. Gives 0 if the kernel will not lend this memory.
  size_t fill(iovec* vectors, int count);
  // Gives whether the socket took everything.
  bool drain(Socket& socket);

 private:
  Fd out_, in_;
  size_t held_ = 0;
};

// A lane holds a pipe only while bytes wait in it, so descriptors do not grow with peers.
class Pipes {
 public:
  // Null if none can be had, and the bytes must be copied.
  std::unique_ptr<Pipe> borrow();
  void give_back(std::unique_ptr<Pipe> pipe);
  // Closes the idle ones, since all of a user's pipes count against one limit, and allows a new try at making
  // one.
  void trim();

 private:
  static constexpr int kMaxPipes = 16;

  std::vector<std::unique_ptr<Pipe>> idle_;
  int lent_ = 0;
  bool refused_ = false;
};

}  // namespace kvflow
