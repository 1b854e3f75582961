// Finds out what the kernel lets this process see of a peer that may be on the same host.
#pragma once

#include "backends/local/process.h"
#include "core/grant_table.h"

namespace kvflow {

struct LocalPeer : Counted {
  explicit LocalPeer(const SegmentName& own_grant_table);

  // What the peer passes to its own `probe`.
  std::string card() const;
  void probe(std::string_view peer_card);

  bool mappable() const { return their_ring != nullptr; }

  SegmentName own_grant_table;
  std::unique_ptr<Segment> own_ring;
  Process process;
  std::unique_ptr<Mapping> their_grant_table, their_ring;
  bool readable = false;
};

}  // namespace kvflow
