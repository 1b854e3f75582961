#include "backends/local/passed_files.h"

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "core/segment.h"

namespace kvflow {
namespace {

constexpr int kBacklog = 16;
constexpr size_t kMaxOffered = 16;
// What a user namespace reports for every user that it does not map.
constexpr uid_t kOverflowUid = 65534;

Fd new_socket() {
  return {socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0), "making a Unix socket"};
}

// Calls `bind` or `connect` with an abstract name.
bool with_name(int (*call)(int, const sockaddr*, socklen_t), const Fd& socket, uint64_t name) {
  sockaddr_un address{AF_UNIX, {}};
  const size_t nbytes =
      ("kvflow-" + std::to_string(name)).copy(address.sun_path + 1, sizeof address.sun_path - 1);
  return call(socket.get(), reinterpret_cast<sockaddr*>(&address),
              offsetof(sockaddr_un, sun_path) + 1 + nbytes) == 0;
}

bool is_this_user(const Fd& socket) {
  ucred peer{};
  socklen_t nbytes = sizeof peer;
  return getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &nbytes) == 0 && peer.uid == geteuid() &&
         peer.uid != kOverflowUid;
}

// One byte, and room for one descriptor.
struct Message : msghdr {
  Message() : msghdr{} {
    msg_iov = &vector;
    msg_iovlen = 1;
    msg_control = control;
    msg_controllen = sizeof control;
  }

  char byte = 0;
  iovec vector{&byte, 1};
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {};
};

}  // namespace

PassedFiles::PassedFiles() : address_{random_word(), random_word()}, listener_(new_socket()) {
  if (!with_name(::bind, listener_, address_.name) || listen(listener_.get(), kBacklog) < 0)
    throw system_failure(Code::kDenied, "listening on a Unix socket");
}

void PassedFiles::connect(const Address& theirs) {
  out_ = new_socket();
  if (!with_name(::connect, out_, theirs.name) || !is_this_user(out_) ||
      send(out_.get(), &theirs.token, sizeof theirs.token, MSG_NOSIGNAL) < 0) {
    throw Failure(Code::kDenied, "the peer is another user, or in another network namespace");
  }
}

void PassedFiles::accept() {
  // The peer's is among the first, since it was queued before any that strangers go on making.
  for (int left = kBacklog + 1; left > 0 && !in_; --left) {
    Fd caller(accept4(listener_.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC),
              "accepting a Unix socket");
    uint64_t token = 0;
    if (is_this_user(caller) && recv(caller.get(), &token, sizeof token, 0) > 0 && token == address_.token)
      in_ = std::move(caller);
  }
  listener_.close();
  if (!in_) throw malformed("no connection to pass descriptors on");
}

void PassedFiles::offer(int fd) {
  Message message;
  cmsghdr* const header = CMSG_FIRSTHDR(&message);
  header->cmsg_len = CMSG_LEN(sizeof fd);
  header->cmsg_level = SOL_SOCKET;
  header->cmsg_type = SCM_RIGHTS;
  std::memcpy(CMSG_DATA(header), &fd, sizeof fd);
  if (sendmsg(out_.get(), &message, MSG_NOSIGNAL) < 0)
    throw system_failure(errno == EPIPE ? Code::kPeerLost : Code::kCapacity, "passing a descriptor");
}

Fd PassedFiles::take(int64_t, const std::string& name, int, const char* doing) {
  while (!offered_.count(name)) {
    Message message;
    if (recvmsg(in_.get(), &message, MSG_CMSG_CLOEXEC) <= 0) return {};
    int fd = -1;
    if (const cmsghdr* const header = CMSG_FIRSTHDR(&message)) std::memcpy(&fd, CMSG_DATA(header), sizeof fd);
    errno = EMFILE;  // The kernel drops a descriptor that this process has no room for.
    Fd file(fd, doing);
    if (offered_.size() == kMaxOffered) throw malformed("descriptors that it never named");
    const std::string its_name = name_of(file);
    offered_.emplace(its_name, std::move(file));
  }
  return std::move(offered_.extract(offered_.find(name)).mapped());
}

}  // namespace kvflow
