#include "backends/rdma/memory_region.h"

#include <unistd.h>

#include "core/numa.h"

namespace kvflow {
namespace {

// Layers are often views of one allocation, which then takes one registration.
std::vector<Keys::Range> pages_of(const std::vector<Tensor>& tensors) {
  const uint64_t page = getpagesize();
  std::vector<Keys::Range> all, merged;
  for (const Tensor& tensor : tensors) {
    if (tensor.low == tensor.high) continue;
    all.push_back({(tensor.address + tensor.low) / page * page,
                   (tensor.address + tensor.high + page - 1) / page * page});
  }
  std::sort(all.begin(), all.end(), [](auto& a, auto& b) { return a.begin < b.begin; });
  for (const Keys::Range& range : all) {
    if (merged.empty() || merged.back().end < range.begin) merged.push_back(range);
    merged.back().end = std::max(merged.back().end, range.end);
  }
  return merged;
}

}  // namespace

void MemoryRegion::open(const std::vector<Tensor>& tensors, const std::vector<std::unique_ptr<Nic>>& nics) {
  local.ranges = remote.ranges = pages_of(tensors);
  for (const auto& nic : nics) {
    for (const Keys::Range& range : local.ranges) add(*nic, range);
  }
  if (!local.ranges.empty())
    local.numa_node = remote.numa_node = Numa::node_of(reinterpret_cast<void*>(local.ranges[0].begin));
}

void MemoryRegion::add(const Nic& nic, Keys::Range range) {
  if (nic.dead) {
    // No connection uses a dead NIC, and it must not fail the registration for the others.
    local.keys.push_back(0);
    return remote.keys.push_back(0);
  }
  const auto& lib = nic.lib;
  const uint64_t nbytes = range.end - range.begin;
  const std::string doing = "registering " + std::to_string(nbytes) + " bytes with " + nic.name;
  if (nbytes > nic.max_region_nbytes)
    throw Failure(Code::kCapacity,
                  doing + ": it takes no more than " + std::to_string(nic.max_region_nbytes));
  const auto with = [&](unsigned access) {
    return lib.ibv_reg_mr_iova2(nic.domain.get(), reinterpret_cast<void*>(range.begin), nbytes, range.begin,
                                access | verbs::kRemoteRead | verbs::kRelaxedOrder);
  };
  verbs::Mr* made = with(verbs::kLocalWrite);
  if (!made && errno == EFAULT) made = with(0);  // Read-only pages can still be a source.
  registrations_.push_back(owned(made, lib.ibv_dereg_mr, doing));
  local.keys.push_back(made->lkey);
  remote.keys.push_back(made->rkey);
}

}  // namespace kvflow
