#include "staging/staging_pools.h"

namespace kvflow {
namespace {

// Shared pages, so that a peer on this host reads them with no system call, even from another container.
void allocate_shared(const Pool::Allocated& allocated) {
  std::shared_ptr<Segment> pages;
  const Status status = attempt([&] { pages = std::make_shared<Segment>(StagingPools::kHostNbytes); });
  allocated({pages, pages ? pages->data() : nullptr}, status);
}

}  // namespace

StagingPools::StagingPools(Runtime& runtime, Grants& grants)
    : runtime_(runtime),
      grants_(grants),
      host_(std::make_shared<HostMover>(runtime)),
      plain_(Pool(runtime, grants, {kHostNbytes, 32, {}}, allocate_shared)) {}

Mover* StagingPools::mover(Device src, Device dst) const {
  if (src.on_host() && dst.on_host()) return host_.get();
  const auto found = routes_.find({src, dst});
  return found == routes_.end() ? nullptr : found->second;
}

void StagingPools::add_pinned(Device memory, uint64_t max_nbytes, const Pool::Allocate& allocate) {
  const Pool empty(runtime_, grants_, {kPinnedNbytes, max_nbytes / kPinnedNbytes / 2, memory}, allocate);
  pinned_.emplace(memory, empty);
}

}  // namespace kvflow
