// The `local` back end. Its handshake finds out what the kernel lets each process see of the other.
#include "backends/backend.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "backends/local/local.h"
#include "backends/local/ring.h"

namespace kvflow {
namespace {

// What the kernel forbids only rules out this back end, but running out of descriptors or memory is an error.
template <class Work>
void if_allowed(Work&& work) {
  const Status status = attempt(work);
  if (status.code == Code::kCapacity) throw Failure(status);
}

// Pids mean the same to two processes only if this is the same for both.
std::string pid_space() {
  char boot[64] = {};
  if_allowed([&] {
    const Fd file(open("/proc/sys/kernel/random/boot_id", O_RDONLY | O_CLOEXEC), "reading the boot id");
    if (::read(file.get(), boot, sizeof boot - 1) < 0) boot[0] = 0;
  });
  struct stat space{};
  stat("/proc/self/ns/pid", &space);
  return boot + std::to_string(space.st_ino);
}

class LocalEndpoint : public Endpoint {
 public:
  explicit LocalEndpoint(const SegmentName& grant_table) : own_grant_table_(grant_table) {}

  std::string conn_info() const override {
    Buffer out;
    out.put_text(pid_space_).put(getpid()).put(own_grant_table_).put(own_ring_->name());
    return std::string(out.view());
  }

  Coverage probe(Reader theirs) override {
    if (theirs.get_text() != pid_space_) return Coverage::kNone;
    peer_.process = {theirs.get<pid_t>(), theirs.get<SegmentName>()};
    const auto ring = theirs.get<SegmentName>();
    if (ring.nbytes < RingStream::segment_nbytes()) throw malformed("a ring that is too small");
    if_allowed([&] {
      peer_.grant_table = Mapping::of_peer(peer_.process.pid, peer_.process.grant_table, false);
      their_ring_ = Mapping::of_peer(peer_.process.pid, ring, true);
      iovec to[1], from[1];
      peer_.process.read(to, 0, from, 0, 0);
      peer_.readable = true;
    });
    return peer_.readable ? Coverage::kAll : their_ring_ ? Coverage::kSome : Coverage::kNone;
  }

  std::shared_ptr<Mover> connect(Link& link, LinkSockets& sockets) override {
    sockets.stream = std::make_unique<RingStream>(link.runtime().reactor.poller(), std::move(sockets.control),
                                                  std::move(own_ring_), std::move(their_ring_));
    return std::make_shared<LocalMover>(link.runtime(), std::move(peer_));
  }

 private:
  const std::string pid_space_ = pid_space();
  const SegmentName own_grant_table_;
  std::unique_ptr<Segment> own_ring_ = std::make_unique<Segment>(RingStream::segment_nbytes());
  std::unique_ptr<Mapping> their_ring_;
  LocalPeer peer_;
};

class LocalBackend : public Backend {
 public:
  explicit LocalBackend(const Context& context) : grant_table_(context.grants.grant_table().name()) {}

  std::unique_ptr<Endpoint> endpoint() override { return std::make_unique<LocalEndpoint>(grant_table_); }

 private:
  const SegmentName grant_table_;
};

const BackendType kLocal{"local", "local", 20, BackendType::make<LocalBackend>};

}  // namespace
}  // namespace kvflow
