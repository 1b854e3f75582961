#include "staging/staging_pools.h"

#include <sys/mman.h>

namespace kvflow {
namespace {

// Pages of its own: on older kernels a forked child loses those that are registered for RDMA.
void map_pages(const Pool::Allocated& allocated) {
  constexpr size_t nbytes = StagingPools::kPackedNbytes;
  void* const pages = mmap(nullptr, nbytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED)
    return allocated(nullptr, system_failure(Code::kCapacity, "making a buffer").status);
  allocated({static_cast<char*>(pages), [](char* mapped) { munmap(mapped, nbytes); }}, {});
}

}  // namespace

StagingPools::StagingPools(Runtime& runtime, Grants& grants)
    : runtime_(runtime),
      grants_(grants),
      host_(std::make_shared<HostMover>(runtime)),
      packing_(runtime, grants, {kPackedNbytes, 32, {}}, map_pages) {}

Mover* StagingPools::mover(Device src, Device dst) const {
  if (src.on_host() && dst.on_host()) return host_.get();
  const auto found = routes_.find({src, dst});
  return found == routes_.end() ? nullptr : found->second;
}

size_t StagingPools::buffers() const {
  size_t count = packing_.size();
  for (const auto& [memory, pools] : pinned_) count += pools.buffers();
  return count;
}

void StagingPools::add_pinned(Device memory, uint64_t max_nbytes, const Pool::Allocate& allocate) {
  const Pool empty(runtime_, grants_, {kPinnedNbytes, max_nbytes / kPinnedNbytes / 2, memory}, allocate);
  pinned_.emplace(memory, PinnedPools{empty, empty});
}

}  // namespace kvflow
