#include "transport/wiring.h"

#include <fcntl.h>

#include "transport/local.h"
#include "transport/ring.h"
#include "transport/tcp.h"

namespace kvflow {
namespace {

Socket duplicate(int fd) { return Socket(Descriptor(fcntl(fd, F_DUPFD_CLOEXEC, 0), "taking over a socket")); }

}  // namespace

uint64_t wire_link(Core& core, Link::Terms terms, int control, const std::vector<int>& lanes,
                   Neighbour* neighbour) {
  Socket socket = duplicate(control);
  std::vector<Socket> lane_sockets;
  for (int lane : lanes) lane_sockets.push_back(duplicate(lane));
  return core.link(terms, [&](Link& link) -> std::unique_ptr<Stream> {
    if (neighbour) link.add(std::make_shared<LocalMover>(link.runtime(), *neighbour));
    if (!lanes.empty()) {
      const auto tcp = std::make_shared<TcpMover>(link, std::move(lane_sockets));
      link.add(tcp, tcp.get());
    }
    Poller& poller = link.runtime().reactor.poller();
    if (!neighbour) return std::make_unique<SocketStream>(poller, std::move(socket));
    return std::make_unique<RingStream>(poller, std::move(socket), std::move(neighbour->own_ring),
                                        std::move(neighbour->their_ring));
  });
}

}  // namespace kvflow
