// The `local` back end. Its handshake finds out what the kernel lets each process see of the other.
#include "backends/backend.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "backends/local/local.h"
#include "backends/local/passed_files.h"
#include "backends/local/ring.h"

namespace kvflow {
namespace {

// What the kernel forbids only rules out this back end, but running out of descriptors or memory is an error.
template <class Work>
void if_allowed(Work&& work) {
  const Status status = attempt(work);
  if (status.code == Code::kCapacity) throw Failure(status);
}

std::string boot_id() {
  char boot[64] = {};
  if_allowed([&] {
    const Fd file(open("/proc/sys/kernel/random/boot_id", O_RDONLY | O_CLOEXEC), "reading the boot id");
    if (::read(file.get(), boot, sizeof boot - 1) < 0) boot[0] = 0;
  });
  return boot;
}

uint64_t pid_namespace() {
  struct stat space{};
  stat("/proc/self/ns/pid", &space);
  return space.st_ino;
}

class LocalEndpoint : public Endpoint {
 public:
  explicit LocalEndpoint(const SegmentName& grant_table) : own_grant_table_(grant_table) {
    if_allowed([&] { passed_ = std::make_shared<PassedFiles>(); });
  }

  std::string conn_info() const override {
    Buffer out;
    out.put_text(boot_id_).put(pid_namespace()).put(getpid()).put(own_grant_table_).put(own_ring_->name());
    return std::string(out.put(passed_ ? passed_->address() : PassedFiles::Address{}).view());
  }

  Coverage probe(Reader theirs) override {
    if (theirs.get_text() != boot_id_) return passed_ = nullptr, Coverage::kNone;
    const bool same_pids = theirs.get<uint64_t>() == pid_namespace();
    peer_.process = {theirs.get<pid_t>(), theirs.get<SegmentName>()};
    their_ring_name_ = theirs.get<SegmentName>();
    if (their_ring_name_.nbytes < RingStream::segment_nbytes()) throw malformed("a ring that is too small");
    return same_pids ? probe_procfs() : probe_socket(theirs.get<PassedFiles::Address>());
  }

  std::shared_ptr<Mover> connect(Link& link, LinkSockets& sockets) override {
    // The peer made its offers when it probed, which it has done only by now.
    if (passed_) passed_->accept(), map_peer();
    sockets.files = peer_.files;
    sockets.stream = std::make_unique<RingStream>(link.runtime().reactor.poller(), std::move(sockets.control),
                                                  std::move(own_ring_), std::move(their_ring_));
    return std::make_shared<LocalMover>(link, std::move(peer_));
  }

 private:
  Coverage probe_procfs() {
    passed_ = nullptr;
    peer_.files = std::make_shared<ProcFiles>(peer_.process.pid);
    if_allowed([&] {
      map_peer();
      iovec to[1], from[1];
      peer_.process.read(to, 0, from, 0, 0);
      peer_.readable = true;
    });
    return peer_.readable ? Coverage::kAll : their_ring_ ? Coverage::kSome : Coverage::kNone;
  }

  Coverage probe_socket(const PassedFiles::Address& theirs) {
    if_allowed([&] {
      if (!passed_) return;
      passed_->connect(theirs);
      for (const SegmentName& segment : {own_grant_table_, own_ring_->name()}) passed_->offer(segment.fd);
      peer_.files = passed_;
    });
    return peer_.files ? Coverage::kSome : Coverage::kNone;
  }

  void map_peer() {
    peer_.grant_table = Mapping::of_peer(*peer_.files, peer_.process.grant_table, false);
    their_ring_ = Mapping::of_peer(*peer_.files, their_ring_name_, true);
  }

  const std::string boot_id_ = boot_id();
  const SegmentName own_grant_table_;
  std::unique_ptr<Segment> own_ring_ = std::make_unique<Segment>(RingStream::segment_nbytes());
  std::shared_ptr<PassedFiles> passed_;  // Null once it is known not to be needed.
  SegmentName their_ring_name_;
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
