// A connected, non-blocking TCP socket, and the Stream over one.
#pragma once

#include <sys/uio.h>

#include "core/poller.h"
#include "core/stream.h"

namespace kvflow {

class Tls;

class Socket {
 public:
  explicit Socket(Fd fd, std::shared_ptr<Tls> tls = nullptr);

  int fd() const { return fd_.get(); }
  // Set if the handshake agreed on encryption. Whoever takes the socket over does the encrypting.
  const std::shared_ptr<Tls>& tls() const { return tls_; }
  explicit operator bool() const { return static_cast<bool>(fd_); }

  // These return 0 rather than wait, and throw once the connection has ended.
  size_t receive(iovec* vectors, int count);
  size_t send(iovec* vectors, int count);
  size_t receive(void* into, size_t nbytes);
  size_t send(const void* from, size_t nbytes);
  // Only for threads that block SIGPIPE, as ours do.
  size_t splice(int pipe, size_t nbytes);

  // Starts the receive buffer at a size that the kernel would take many transfers to reach.
  void expect_bursts(int nbytes);
  // How many of the bytes sent the peer's kernel has not acknowledged.
  size_t unacknowledged() const;
  // Has `close` drop those bytes, and reset the connection.
  void reset_on_close();
  bool hung_up() const;
  void close() { fd_.close(); }

 private:
  Fd fd_;
  std::shared_ptr<Tls> tls_;
};

class SocketStream : public Stream {
 public:
  SocketStream(Poller& poller, Socket socket) : poller_(poller), socket_(std::move(socket)) {}
  ~SocketStream() override { poller_.forget(socket_.fd()); }

  const char* transport() const override { return "tcp"; }
  void open(std::function<void()> ready) override { poller_.watch(socket_.fd(), armed_, std::move(ready)); }
  bool arm(bool reading, bool writing) override;
  size_t read(char* into, size_t capacity) override { return socket_.receive(into, capacity); }
  size_t write(std::string_view bytes) override;
  size_t undelivered() const override { return socket_.unacknowledged(); }
  void reset_on_close() override { socket_.reset_on_close(); }
  bool hung_up() override { return socket_.hung_up(); }

 private:
  Poller& poller_;
  Socket socket_;
  uint32_t armed_ = EPOLLIN;
};

}  // namespace kvflow
