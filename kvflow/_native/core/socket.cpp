#include "core/socket.h"

#include <fcntl.h>
#include <linux/sockios.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include "core/link.h"

namespace kvflow {
namespace {

size_t moved_nbytes(ssize_t result) {
  if (result > 0) return result;
  if (result == 0 || errno == ECONNRESET || errno == EPIPE) throw Failure(Link::lost());
  if (errno == EAGAIN || errno == EINTR) return 0;
  throw system_failure(Code::kPeerLost, "the connection failed");
}

msghdr message_of(iovec* vectors, int count) {
  msghdr message{};
  message.msg_iov = vectors;
  message.msg_iovlen = count;
  return message;
}

// Transfers are too short for BBR to estimate the bandwidth, and its pacing then costs a third of the rate.
// Any other congestion control that the operator chose is kept.
void avoid_pacing(int fd) {
  char current[16] = {};
  socklen_t nbytes = sizeof current - 1;
  getsockopt(fd, IPPROTO_TCP, TCP_CONGESTION, current, &nbytes);
  if (std::string_view(current).substr(0, 3) != "bbr") return;
  for (const std::string_view other : {"cubic", "reno"}) {
    if (setsockopt(fd, IPPROTO_TCP, TCP_CONGESTION, other.data(), other.size()) == 0) return;
  }
}

}  // namespace

Socket::Socket(Fd fd, std::shared_ptr<Tls> tls) : fd_(std::move(fd)), tls_(std::move(tls)) {
  const int on = 1;
  setsockopt(fd_.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
  avoid_pacing(fd_.get());
}

size_t Socket::receive(iovec* vectors, int count) {
  msghdr message = message_of(vectors, count);
  return moved_nbytes(recvmsg(fd(), &message, MSG_DONTWAIT));
}

size_t Socket::send(iovec* vectors, int count) {
  const msghdr message = message_of(vectors, count);
  return moved_nbytes(sendmsg(fd(), &message, MSG_DONTWAIT | MSG_NOSIGNAL));
}

size_t Socket::receive(void* into, size_t nbytes) {
  return moved_nbytes(recv(fd(), into, nbytes, MSG_DONTWAIT));
}

size_t Socket::send(const void* from, size_t nbytes) {
  return moved_nbytes(::send(fd(), from, nbytes, MSG_DONTWAIT | MSG_NOSIGNAL));
}

size_t Socket::splice(int pipe, size_t nbytes) {
  return moved_nbytes(::splice(pipe, nullptr, fd(), nullptr, nbytes, SPLICE_F_NONBLOCK));
}

void Socket::expect_bursts(int nbytes) {
  // Setting a low-water mark grows the buffer to fit it. SO_RCVBUF is often capped lower, and ends
  // autotuning.
  for (const int mark : {nbytes, 1}) setsockopt(fd(), SOL_SOCKET, SO_RCVLOWAT, &mark, sizeof mark);
}

size_t Socket::unacknowledged() const {
  int nbytes = 0;
  ioctl(fd(), SIOCOUTQ, &nbytes);
  return nbytes;
}

void Socket::reset_on_close() {
  const linger none{1, 0};
  setsockopt(fd(), SOL_SOCKET, SO_LINGER, &none, sizeof none);
}

bool Socket::hung_up() const {
  pollfd watched{fd(), POLLRDHUP, 0};
  return ::poll(&watched, 1, 0) > 0;
}

bool SocketStream::arm(bool reading, bool writing) {
  const uint32_t wanted = (reading ? uint32_t{EPOLLIN} : 0) | (writing ? uint32_t{EPOLLOUT} : 0);
  if (std::exchange(armed_, wanted) != wanted) poller_.change(socket_.fd(), wanted);
  return false;
}

size_t SocketStream::write(std::string_view bytes) {
  size_t sent = bytes.size();
  attempt([&] { sent = socket_.send(bytes.data(), bytes.size()); });
  return sent;
}

}  // namespace kvflow
