// Finds out what the kernel lets this process see of a peer that may be on the same host.
#pragma once

#include "core/cursor.h"
#include "core/witness.h"

namespace kvflow {

// Another process's ordinary memory, through process_vm_readv.
struct Process {
  pid_t pid = 0;
  SegmentName witnesses;

  // Throws if the read fails, or the pid has passed to another program.
  void read(Cursor& dst, Cursor& src, size_t nbytes) const;
  // Each array has room for one vector more than its count.
  void read(iovec* dst, int dst_count, iovec* src, int src_count, size_t nbytes) const;
};

struct Neighbour : Counted {
  explicit Neighbour(const SegmentName& own_witnesses);

  // What the peer passes to its own `probe`.
  std::string card() const;
  void probe(std::string_view peer_card);

  bool mappable() const { return their_ring != nullptr; }

  SegmentName own_witnesses;
  std::unique_ptr<Segment> own_ring;
  Process process;
  std::unique_ptr<Mapping> their_witnesses, their_ring;
  bool readable = false;
};

}  // namespace kvflow
