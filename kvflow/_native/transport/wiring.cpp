#include "transport/wiring.h"

#include <fcntl.h>

#include "rdma/rdma.h"
#include "transport/local.h"
#include "transport/ring.h"
#include "transport/tcp.h"

namespace kvflow {
namespace {

Socket duplicate(int fd) { return Socket(Descriptor(fcntl(fd, F_DUPFD_CLOEXEC, 0), "taking over a socket")); }

}  // namespace

Event Nics::open(Core& core, RdmaOptions options) {
  return core.add_service([made = fabric_, options = std::move(options)](Runtime& runtime, Grants& grants) {
    const auto fabric = std::make_shared<Fabric>(runtime, grants, Nic::find_all(options));
    *made = fabric.get();
    return fabric;
  });
}

std::string Nics::card() const {
  std::vector<Whereabouts> ports;
  for (const auto& nic : fabric().nics()) ports.push_back(nic->at_start);
  return std::string(Buffer().put_array(ports).view());
}

uint64_t wire_link(Core& core, Link::Terms terms, int control, const std::vector<int>& lanes,
                   Neighbour* neighbour, const Nics* nics, const std::string& their_nics) {
  auto their_ports = nics ? Reader(their_nics).get_array<Whereabouts>() : std::vector<Whereabouts>();
  Socket socket = duplicate(control);
  std::vector<Socket> lane_sockets;
  for (int lane : lanes) lane_sockets.push_back(duplicate(lane));
  return core.link(terms, [&](Link& link) -> std::unique_ptr<Stream> {
    if (neighbour) link.add(std::make_shared<LocalMover>(link.runtime(), *neighbour));
    const auto tcp = lanes.empty() ? nullptr : std::make_shared<TcpMover>(link, std::move(lane_sockets));
    if (nics) link.add(std::make_shared<RdmaMover>(nics->fabric(), link, std::move(their_ports), tcp));
    if (tcp) link.add(tcp, tcp.get());
    Poller& poller = link.runtime().reactor.poller();
    if (!neighbour) return std::make_unique<SocketStream>(poller, std::move(socket));
    return std::make_unique<RingStream>(poller, std::move(socket), std::move(neighbour->own_ring),
                                        std::move(neighbour->their_ring));
  });
}

}  // namespace kvflow
