#include "sockets.h"

#include <netdb.h>
#include <poll.h>
#include <unistd.h>

namespace standin::fabric {
namespace {

// A socket for "ip:port" or "[ip]:port", on which `use` has worked.
int open_socket(const std::string& name, const std::function<bool(int, const addrinfo&)>& use) {
  const size_t colon = name.rfind(':'), bracket = name[0] == '[';
  const std::string host = name.substr(bracket, colon - 2 * bracket), port = name.substr(colon + 1);
  addrinfo wanted{}, *found = nullptr;
  wanted.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV;
  if (port == "0" || getaddrinfo(host.c_str(), port.c_str(), &wanted, &found))
    throw Failure{kBadArgument, "not an IP address and a port"};
  const int made = socket(found->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
  const bool worked = made >= 0 && use(made, *found);
  freeaddrinfo(found);
  if (worked) return made;
  close(made);
  throw Failure{kFailed, "the port is in use, or does not answer"};
}

bool bind_and_listen(int socket, const addrinfo& at) {
  return bind(socket, at.ai_addr, at.ai_addrlen) == 0 && listen(socket, 128) == 0;
}

bool receive(int socket, void* into, size_t nbytes) {
  return nbytes == 0 || recv(socket, into, nbytes, MSG_WAITALL) == ssize_t(nbytes);
}

}  // namespace

Listener::Listener(const std::string& name, std::function<Regions()> regions)
    : socket_(open_socket(name, bind_and_listen)),
      regions_(std::move(regions)),
      thread_([this] { serve(); }) {}

Listener::~Listener() {
  shutdown(socket_, SHUT_RDWR);
  thread_.join();
  close(socket_);
}

void Listener::serve() {
  pthread_setname_np(pthread_self(), "hixl-listener");
  std::vector<pollfd> sockets{{socket_, POLLIN, 0}};
  while (!(sockets[0].revents & POLLHUP)) {
    if (poll(sockets.data(), sockets.size(), -1) < 0) continue;
    for (size_t i = sockets.size() - 1; i > 0; --i)
      if (sockets[i].revents) close(sockets[i].fd), sockets.erase(sockets.begin() + i);
    const int caller = sockets[0].revents ? accept4(socket_, nullptr, nullptr, SOCK_CLOEXEC) : -1;
    if (caller < 0) continue;
    const Regions regions = (Lock(state().mutex), regions_());
    const size_t count = regions.size();
    send(caller, &count, sizeof count, MSG_NOSIGNAL | MSG_MORE);
    send(caller, regions.data(), count * sizeof(Region), MSG_NOSIGNAL);
    sockets.push_back({caller, POLLIN, 0});
  }
  for (size_t i = 1; i < sockets.size(); ++i) close(sockets[i].fd);
}

int dial(const std::string& name, int milliseconds, Regions& theirs) {
  return open_socket(name, [&](int socket, const addrinfo& at) {
    const timeval timeout{milliseconds / 1000, milliseconds % 1000 * 1000};
    for (int option : {SO_SNDTIMEO, SO_RCVTIMEO})
      setsockopt(socket, SOL_SOCKET, option, &timeout, sizeof timeout);
    size_t count = 0;
    if (connect(socket, at.ai_addr, at.ai_addrlen) || !receive(socket, &count, sizeof count) || count > 4096)
      return false;
    theirs.resize(count);
    return receive(socket, theirs.data(), count * sizeof(Region));
  });
}

bool has_hung_up(int socket) {
  pollfd one{socket, POLLIN, 0};
  return poll(&one, 1, 0) > 0;
}

}  // namespace standin::fabric
