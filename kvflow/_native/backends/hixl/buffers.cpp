#include "backends/hixl/buffers.h"

#include "device/acl/acl.h"
#include "device/acl/context.h"

namespace kvflow::hixl {
namespace {

// HIXL takes 4096 regions, and no link has a use for nearly so many.
constexpr uint64_t kMaxEachWay = 1024;

}  // namespace

Buffers::Buffers(Runtime& runtime, Grants& grants, Device device, uint64_t max_nbytes)
    : device(device),
      pools(Pool(runtime, grants, {kNbytes, std::min(max_nbytes / kNbytes / 2, kMaxEachWay), device},
                 [this](const Pool::Allocated& allocated) {
                   allocated({reinterpret_cast<char*>(regions_.at(++pooled_).address), [](char*) {}}, {});
                 })) {
  const acl::OnDevice there(device.index());
  try {
    while (regions_.size() <= 2 * pools.incoming.options.max_buffers) {
      const uint64_t nbytes = regions_.empty() ? kScratchNbytes : kNbytes;
      void* made = nullptr;
      // HCCS needs huge pages.
      acl::check(acl::library().aclrtMalloc(&made, nbytes, acl::kHugePagesOnly), "allocating HIXL's buffers");
      regions_.push_back({reinterpret_cast<uint64_t>(made), nbytes});
    }
  } catch (...) {
    free();
    throw;
  }
}

void Buffers::retire(uint64_t address) {
  retired_.insert(address);
  if (address != scratch()) pools.incoming.retire(address);
}

void Buffers::free() {
  attempt([&] {
    const acl::OnDevice there(device.index());
    for (const Region& region : regions_) {
      if (!retired_.count(region.address)) acl::library().aclrtFree(reinterpret_cast<void*>(region.address));
    }
  });
}

}  // namespace kvflow::hixl
