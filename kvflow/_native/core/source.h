// An exchange whose bytes a peer is taking from this process.
#pragma once

#include "core/exchange.h"
#include "core/mover.h"

namespace kvflow {

class Source : public Exchange {
 public:
  using Exchange::Exchange;

  // Throws unless those bytes are part of it.
  void check(uint64_t offset, uint64_t nbytes) const {
    if (nbytes == 0 || offset > src_.nbytes() || nbytes > src_.nbytes() - offset) {
      throw malformed("a request for bytes outside its transfer");
    }
  }
  const End& source() const { return src_; }

  // A thread or a device reads the source only between these two. `begin_read` fails once the outcome is
  // settled.
  bool begin_read() { return !concluded() && ++readers_; }
  void end_read() {
    --readers_;
    end_if_still();
  }

 protected:
  bool busy() const override { return readers_ > 0; }

  End src_;

 private:
  int readers_ = 0;
};

// Answers a peer's WANT frames, for a transport that does not read by itself.
class Supplier {
 public:
  // `source` is null if the transfer is over; the peer must still be told that nothing comes.
  virtual void supply(std::shared_ptr<Source> source, uint64_t offset, uint64_t nbytes, uint32_t lane) = 0;
  // The link has ended, and the peer has been told why.
  virtual void disconnect() = 0;

 protected:
  ~Supplier() = default;
};

}  // namespace kvflow
