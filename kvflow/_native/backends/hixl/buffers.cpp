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
                   char* const next = reinterpret_cast<char*>(unpooled_.back());
                   unpooled_.pop_back();
                   allocated({next, [](char*) {}}, {});
                 })) {
  acl::enter_default_context(device.index());
  try {
    scratch_ = allocate(kScratchNbytes);
    while (unpooled_.size() < 2 * pools.incoming.capacity()) unpooled_.push_back(allocate(kNbytes));
  } catch (...) {
    free();
    throw;
  }
}

uint64_t Buffers::allocate(uint64_t nbytes) {
  void* made = nullptr;
  // HCCS needs huge pages.
  acl::check(acl::library().aclrtMalloc(&made, nbytes, acl::kHugePagesOnly), "allocating HIXL's buffers");
  return regions_.emplace_back(Region{reinterpret_cast<uint64_t>(made), nbytes}).address;
}

void Buffers::retire(uint64_t address) {
  retired_.insert(address);
  if (address != scratch()) pools.incoming.retire(address);
}

void Buffers::free() {
  attempt([&] {
    acl::enter_default_context(device.index());
    for (const Region& region : regions_) {
      if (!retired_.count(region.address)) acl::library().aclrtFree(reinterpret_cast<void*>(region.address));
    }
  });
}

}  // namespace kvflow::hixl
