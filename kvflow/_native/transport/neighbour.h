// Finds out what the kernel lets this process see of a peer that may be on the same host.
#pragma once

#include "core/witness.h"
#include "transport/process.h"

namespace kvflow {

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
