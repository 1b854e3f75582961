// The calls that older CANN versions lack. A second library is linked without this file.
#include <sys/utsname.h>

#include <algorithm>
#include <cstdio>

#include "acl.h"

namespace standin {
namespace {

constexpr uint32_t kPinPages = 0x10000000;

struct Route {
  Location dst, src;
  uint8_t reserved[16];
};

bool describes(Location location, const End& end) {
  if (end.device() == kHost) return location.type == kOnHost;
  return location.type == kOnDevice && int(location.id) == end.device();
}

bool kernel_is_old() {
  utsname system{};
  std::pair version(0, 0);
  uname(&system);
  sscanf(system.release, "%d.%d", &version.first, &version.second);
  return version <= std::pair(5, 10);
}

}  // namespace

EXPORT int aclrtHostRegisterV2(void* address, uint64_t nbytes, uint32_t flags) {
  return call(__func__, [&](Lock&) {
    current_device();
    insist(nbytes > 0 && reinterpret_cast<uintptr_t>(address) % kPageNbytes == 0,
           "registering no whole pages");
    insist(flags == kPinPages && !allocation_at(Vendor::kAcl, address),
           "registering with other flags, or twice");
    if (kernel_is_old()) violate("ordinary pages registered on Linux 5.10 or older");
    add_pinned(Vendor::kAcl, Allocation::kRegistered, static_cast<char*>(address), nbytes);
  });
}

EXPORT int aclrtHostUnregister(void* address) {
  return call(__func__, [&](Lock&) {
    current_device();
    release(Vendor::kAcl, address, {Allocation::kRegistered});
  });
}

EXPORT int aclrtMemGetAddressRange(void* address, void** base, size_t* nbytes) {
  return call(__func__, [&](Lock&) {
    current_device();
    auto found = allocation_at(Vendor::kAcl, address);
    if (!found) throw Failure{kBadParameter, "not in an allocation"};
    *nbytes = found->kind == Allocation::kExpandable ? kHugePageNbytes : found->nbytes;
    *base = found->address + (static_cast<char*>(address) - found->address) / *nbytes * *nbytes;
  });
}

EXPORT int aclrtMemcpy2dAsync(void* dst, size_t dst_pitch, const void* src, size_t src_pitch, size_t width,
                              size_t height, int kind, void* stream) {
  return call(__func__, [&](Lock& lock) {
    if (state().settings["no_2d"]) throw Failure{kUnsupported, "no 2D copies"};
    insist(width <= 5'000'000 && height <= 5'242'880, "2D copy too large");
    insist(int64_t(dst_pitch) > 0 && int64_t(src_pitch) > 0, "2D copy with a pitch that is not positive");
    submit(lock, stream, resolve(dst, dst_pitch, src, src_pitch, width, height), kind);
  });
}

// There is no asynchronous batch here, since on A2 and A3 that is a loop of plain copies.
EXPORT int aclrtMemcpyBatch(void** dsts, size_t* dst_sizes, void** srcs, size_t* sizes, size_t count,
                            Route* routes, size_t* starts, size_t route_count, size_t* blamed) {
  return call(__func__, [&](Lock& lock) {
    *blamed = SIZE_MAX;
    if (state().settings["no_batch"]) throw Failure{kUnsupported, "no batch copies"};
    insist(count && route_count, "copy of nothing");
    insist(count <= 4096, "batch too large");
    insist(
        starts[0] == 0 && starts[route_count - 1] < count &&
            std::adjacent_find(starts, starts + route_count, std::greater_equal<>()) == starts + route_count,
        "batch indexes must rise from 0");
    std::vector<Copy> copies;
    for (size_t i = 0, at = 0; i < count; ++i) {
      *blamed = i;
      if (at + 1 < route_count && starts[at + 1] == i) ++at;
      const Route& route = routes[at];
      Copy copy = resolve_flat(dsts[i], dst_sizes[i], srcs[i], sizes[i]);
      insist(copy.dst.device() == kHost || copy.src.device() == kHost, "device to device in a batch");
      insist(describes(route.dst, copy.dst) && describes(route.src, copy.src), "batch with wrong locations");
      insist(std::count(route.reserved, route.reserved + 16, 0) == 16, "reserved bytes must be 0");
      copies.push_back(std::move(copy));
    }
    *blamed = SIZE_MAX;
    std::reverse(copies.begin(), copies.end());  // A batch has no defined order.
    run_batch(lock, std::move(copies));
  });
}

}  // namespace standin
