#include "transport/neighbour.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "core/link.h"
#include "transport/ring.h"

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
    const Descriptor file(open("/proc/sys/kernel/random/boot_id", O_RDONLY | O_CLOEXEC),
                          "reading the boot id");
    if (::read(file.get(), boot, sizeof boot - 1) < 0) boot[0] = 0;
  });
  struct stat space{};
  stat("/proc/self/ns/pid", &space);
  return boot + std::to_string(space.st_ino);
}

}  // namespace

void Process::read(iovec* dst, int dst_count, iovec* src, int src_count, size_t nbytes) const {
  // One call reads one address space, so the word vouches for every byte that came with it.
  uint64_t word = 0;
  dst[dst_count] = {&word, sizeof word};
  src[src_count] = {reinterpret_cast<void*>(witnesses.address), sizeof word};
  const ssize_t result = process_vm_readv(pid, dst, dst_count + 1, src, src_count + 1, 0);
  if (result < 0 && errno == ESRCH) throw Failure(Link::lost());
  if (result < 0 && errno != EFAULT) throw system_failure(Code::kDenied, "reading the peer's memory");
  if (result != static_cast<ssize_t>(nbytes + sizeof word)) {
    throw Failure(Code::kInvalid, "part of the source or the destination is not mapped memory");
  }
  if (word != witnesses.id) throw Failure(Link::lost());
}

void Process::read(Cursor& dst, Cursor& src, size_t nbytes) const {
  constexpr int kVectors = 512;
  iovec to[kVectors + 1], from[kVectors + 1];
  while (nbytes > 0) {
    const Cursor dst_start = dst;
    auto written = dst.fill(to, kVectors, nbytes);
    const auto taken = src.fill(from, kVectors, written.nbytes);
    if (taken.nbytes < written.nbytes) written = (dst = dst_start).fill(to, kVectors, taken.nbytes);
    read(to, written.count, from, taken.count, taken.nbytes);
    nbytes -= taken.nbytes;
  }
}

Neighbour::Neighbour(const SegmentName& own_witnesses)
    : own_witnesses(own_witnesses), own_ring(std::make_unique<Segment>(RingStream::segment_nbytes())) {}

std::string Neighbour::card() const {
  Buffer card;
  card.put_text(pid_space()).put(getpid()).put(own_witnesses).put(own_ring->name());
  return std::string(card.view());
}

void Neighbour::probe(std::string_view peer_card) {
  Reader card(peer_card);
  if (card.get_text() != pid_space()) return;
  process = {card.get<pid_t>(), card.get<SegmentName>()};
  const auto ring = card.get<SegmentName>();
  if (ring.nbytes < RingStream::segment_nbytes()) throw malformed("a ring that is too small");
  if_allowed([&] {
    their_witnesses = Mapping::of_peer(process.pid, process.witnesses, false);
    their_ring = Mapping::of_peer(process.pid, ring, true);
    iovec to[1], from[1];
    process.read(to, 0, from, 0, 0);
    readable = true;
  });
}

}  // namespace kvflow
