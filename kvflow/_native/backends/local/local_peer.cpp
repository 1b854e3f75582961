#include "backends/local/local_peer.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "backends/local/ring.h"
#include "core/link.h"

namespace kvflow {
namespace {

// What the kernel forbids costs only this transport. Running out of something must not pass for that.
template <class Work>
void if_allowed(Work&& work) {
  const Status status = attempt(work);
  if (status.code == Code::kCapacity) throw Failure(status);
}

// Pids mean the same to two processes only if this does.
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

}  // namespace

LocalPeer::LocalPeer(const SegmentName& own_grant_table)
    : own_grant_table(own_grant_table), own_ring(std::make_unique<Segment>(RingStream::segment_nbytes())) {}

std::string LocalPeer::card() const {
  Buffer card;
  card.put_text(pid_space()).put(getpid()).put(own_grant_table).put(own_ring->name());
  return std::string(card.view());
}

void LocalPeer::probe(std::string_view peer_card) {
  Reader card(peer_card);
  if (card.get_text() != pid_space()) return;
  process = {card.get<pid_t>(), card.get<SegmentName>()};
  const auto ring = card.get<SegmentName>();
  if (ring.nbytes < RingStream::segment_nbytes()) throw malformed("a ring that is too small");
  if_allowed([&] {
    their_grant_table = Mapping::of_peer(process.pid, process.grant_table, false);
    their_ring = Mapping::of_peer(process.pid, ring, true);
    iovec to[1], from[1];
    process.read(to, 0, from, 0, 0);
    readable = true;
  });
}

}  // namespace kvflow
