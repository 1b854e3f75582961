// An ordered, non-blocking byte stream to one peer.
#pragma once

#include <functional>
#include <string_view>

#include "core/counted.h"

namespace kvflow {

class Stream : Counted {
 public:
  virtual ~Stream() = default;

  virtual const char* transport() const = 0;

  // `ready` is called on the reactor when what `arm` asked for may have happened.
  virtual void open(std::function<void()> ready) = 0;
  // Returns true if it has happened already, in which case `ready` may not be called.
  virtual bool arm(bool reading, bool writing) = 0;

  // Both return 0 rather than wait. Only `read` reports the end, by throwing, so no last frame is lost.
  virtual size_t read(char* into, size_t capacity) = 0;
  virtual size_t write(std::string_view bytes) = 0;

  // How many of the bytes written are not known to have reached the peer's host.
  virtual size_t undelivered() const { return 0; }
  // Has closing drop those bytes, so that the peer sees the end without reading up to it.
  virtual void reset_on_close() {}

  // Whether the peer has closed its end, or died, by now.
  virtual bool hung_up() = 0;
  // The same, for a peer that is known to be alive. It may need no system call.
  virtual bool left() { return hung_up(); }
};

}  // namespace kvflow
