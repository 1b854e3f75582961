#include "engine/wiring.h"

#include <fcntl.h>
#include <unistd.h>

#include "backends/local/local.h"
#include "backends/local/ring.h"
#include "backends/rdma/rdma.h"
#include "backends/tcp/tcp.h"
#include "device/ipc.h"
#include "staging/staged.h"

namespace kvflow {
namespace {

Socket duplicate(int fd) { return Socket(Fd(fcntl(fd, F_DUPFD_CLOEXEC, 0), "taking over a socket")); }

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

void Devices::use(Core& core, int device, uint64_t staging_nbytes, Seconds patience) {
  if (!npus_) {
    core.extend([&](Runtime& runtime, Grants& grants) {
      const auto npus = std::make_shared<Npus>(runtime, grants, staging_nbytes, patience);
      core.depot().accelerator = npus_ = npus.get();
      return npus;
    });
  }
  const OnDevice opened_outside_the_lock(device);
  core.extend([&](Runtime&, Grants&) { return npus_->use(device), nullptr; });
}

Event Devices::recall(Core& core, Seconds timeout) {
  return core.start(
      [&](auto wait) { npus_ ? npus_->exports.recall([wait] { wait->conclude({}); }) : wait->conclude({}); },
      timeout);
}

uint64_t wire_link(Core& core, Link::Terms terms, int control, const std::vector<int>& lanes,
                   LocalPeer* neighbour, const Nics* nics, const std::string& their_nics) {
  auto their_ports = nics ? Reader(their_nics).get_array<Whereabouts>() : std::vector<Whereabouts>();
  Socket socket = duplicate(control);
  std::vector<Socket> lane_sockets;
  for (int lane : lanes) lane_sockets.push_back(duplicate(lane));
  return core.link(terms, [&](Link& link) -> std::unique_ptr<Stream> {
    const auto staged = [&](StagedMover::Purpose purpose) {
      return std::make_shared<StagedMover>(link.runtime(), core.depot(), &link, purpose);
    };
    const auto through_buffers = staged(StagedMover::Purpose::kDevices);
    if (neighbour)
      link.add_adapter(std::make_shared<IpcMover>(link, core.depot(), through_buffers,
                                                  neighbour->process.pid == getpid()));
    link.add_adapter(through_buffers);
    if (nics) link.add_adapter(staged(StagedMover::Purpose::kShortRuns));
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
