#include "backends/rdma/memory_region.h"

#include <unistd.h>

#include <cmath>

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

// The node that has all the memory, as far as a sample of its pages shows. Else -1, which no NIC is far from.
int node_of(const std::vector<Keys::Range>& ranges) {
  constexpr int kSamples = 64;
  uint64_t nbytes = 0;
  for (const Keys::Range& range : ranges) nbytes += range.end - range.begin;
  std::set<int> nodes;
  for (int i = 0; nbytes && i < kSamples; ++i) {
    // Steps of the golden ratio, since even ones could fall in step with interleaved pages.
    auto offset = static_cast<uint64_t>(std::fmod(i * 0.6180339887, 1) * nbytes);
    auto range = ranges.begin();
    for (; offset >= range->end - range->begin; ++range) offset -= range->end - range->begin;
    nodes.insert(Numa::node_of(reinterpret_cast<void*>(range->begin + offset)));
  }
  nodes.erase(-1);
  return nodes.size() == 1 ? *nodes.begin() : -1;
}

Owned<verbs::Mr> register_range(const Nic& nic, Keys::Range range) {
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
  return owned(made, lib.ibv_dereg_mr, doing);
}

}  // namespace

void MemoryRegion::open(const std::vector<Tensor>& tensors, const Nics& nics,
                        const std::set<size_t>& numbers) {
  local.ranges = pages_of(tensors);
  local.keys.resize(nics.size() * local.ranges.size());
  remote_ = local;
  for (const size_t number : numbers) add(*nics[number], number);
  // Only now is every page there.
  local.numa_node = remote_.numa_node = node_of(local.ranges);
}

void MemoryRegion::add(const Nic& nic, size_t number) {
  // No connection uses a dead NIC, and it must not fail the registration for the others.
  if (nic.dead || registrations_.count(number)) return;
  std::vector<Owned<verbs::Mr>> made;
  for (const Keys::Range& range : local.ranges) made.push_back(register_range(nic, range));
  const std::lock_guard lock(mutex_);
  for (size_t i = 0; i < made.size(); ++i) {
    local.keys[number * made.size() + i] = made[i]->lkey;
    remote_.keys[number * made.size() + i] = made[i]->rkey;
  }
  registrations_[number] = std::move(made);
}

void MemoryRegion::encode_remote_keys(Buffer& out) const {
  const std::lock_guard lock(mutex_);
  remote_.encode(out);
}

}  // namespace kvflow
