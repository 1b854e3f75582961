// Staging in host buffers, between which any back end for host memory is the wire.
#pragma once

#include "staging/staged.h"

namespace kvflow {

// For a move with a device at one end or both.
class DeviceStaging final : public StagedMover {
 public:
  DeviceStaging(Runtime& runtime, StagingPools& pools, Link* link)
      : StagedMover(runtime, {"staging", "host", Mode::kOneSided, StagingPools::kPinnedNbytes, 3}, pools,
                    link) {}

  bool attach(Move& move) override { return !move.src.device().on_host() || !move.dst.device().on_host(); }

 private:
  bool packs(const End& src) const override { return link_ && !src.device().on_host(); }

  Pool* incoming(const Move& move) override {
    return link_ && move.dst.device().on_host() ? nullptr
                                                : &pools_.incoming(move.src.device(), move.dst.device());
  }
};

// For host memory that a back end cannot take as it lies. It asks all of the link's back ends, and not only
// the best, so that no leg is routed back here to wait behind its own slice.
class HostStaging final : public StagedMover {
 public:
  HostStaging(StagingPools& pools, Link& link)
      : StagedMover(link.runtime(), {"staging", "host", Mode::kOneSided, StagingPools::kHostNbytes, 8}, pools,
                    &link) {}

 private:
  bool packs(const End& src) const override { return any_needs(&Mover::needs_packing, src); }

  Pool* incoming(const Move& move) override {
    return any_needs(&Mover::needs_bounce, move.dst) ? &pools_.incoming({}, {}) : nullptr;
  }

  bool any_needs(bool (Mover::*need)(const End&) const, const End& end) const {
    const Router::Movers& movers = link_->router().movers();
    return std::any_of(movers.begin(), movers.end(), [&](auto& mover) { return (*mover.*need)(end); });
  }
};

}  // namespace kvflow
