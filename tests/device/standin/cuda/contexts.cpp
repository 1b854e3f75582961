// Starting the driver, its devices, each thread's stack of contexts, and the errors that last.
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <sstream>

#include "cuda.h"

namespace standin::cuda {
namespace {

// A device's handle is not its ordinal.
constexpr int kFirstHandle = 100;

pid_t started_in = 0;
auto& visible = *new std::vector<int>;
// Their addresses are the handles.
struct Context {
  bool retained = false;
} primaries[2 * kDevices];
thread_local Context* stack[16];
thread_local int depth = 0;

int translated(int code) {
  switch (code) {
    case kBadParameter:
      return kInvalidValue;
    case kNoMemory:
      return kOutOfMemory;
    case kMemoryFault:
      return kIllegalAddress;
    case kDriverFault:
      return kUnknown;
    default:
      return code;
  }
}

int gpu_of(int device) { return gpu_with_ordinal(device - kFirstHandle); }

Context* checked(void* handle) {
  auto* const context = static_cast<Context*>(handle);
  insist(context >= primaries && context < std::end(primaries) && context->retained, "unknown context",
         kInvalidContext);
  return context;
}

int forbidden(const char* name, const char* rule) {
  return driver_call(name, [&](Lock&) { violate(rule); });
}

}  // namespace

int driver_call(const char* name, const Body& body) {
  return translated(call(name, [&](Lock& lock) {
    if (started_in != getpid()) throw Failure{kNotInitialised, "not started"};
    body(lock);
  }));
}

int context_call(const char* name, const Body& body) {
  return driver_call(name, [&](Lock& lock) {
    if (const int fault = state().faults[current_gpu()]) throw Failure{fault, "an earlier fault"};
    body(lock);
  });
}

int unsafe_call(const char* name, const Body& body) {
  return context_call(name, [&](Lock& lock) { check_safe_during_capture(), body(lock); });
}

int release_call(const char* name, const Body& body) {
  return driver_call(name, [&](Lock& lock) { current_gpu(), check_safe_during_capture(), body(lock); });
}

int current_gpu() {
  insist(depth > 0, "no context on this thread", kInvalidContext);
  return stack[depth - 1] - primaries;
}

int gpu_with_ordinal(int ordinal) {
  if (ordinal < 0 || ordinal >= int(visible.size())) throw Failure{kInvalidDevice, "no such device"};
  return visible[ordinal];
}

int ordinal_of(int gpu) {
  const auto found = std::find(visible.begin(), visible.end(), gpu);
  return found == visible.end() ? -1 : found - visible.begin();
}

bool connected(int gpu, int owner) { return gpu == owner || !state().settings["no_peer_access"]; }

EXPORT int cuInit(unsigned flags) {
  return translated(call(__func__, [&](Lock&) {
    insist(flags == 0, "flags must be 0");
    if (started_in == getpid()) return;
    if (started_in) throw Failure{kNotInitialised, "started before a fork"};
    const char* const given = getenv("CUDA_VISIBLE_DEVICES");
    std::istringstream numbers(given ? given : "0,1");
    for (int number; numbers >> number && number >= 0 && number < kDevices; numbers.ignore())
      visible.push_back(kDevices + number);
    if (visible.empty()) throw Failure{kNoDevice, "no device"};
    started_in = getpid();
  }));
}

EXPORT int cuDeviceGetCount(int* count) {
  return driver_call(__func__, [&](Lock&) { *count = visible.size(); });
}

EXPORT int cuDeviceGet(int* device, int ordinal) {
  return driver_call(__func__, [&](Lock&) { gpu_with_ordinal(ordinal), *device = kFirstHandle + ordinal; });
}

EXPORT int cuDeviceGetName(char* name, int capacity, int device) {
  return driver_call(__func__, [&](Lock&) { gpu_of(device), snprintf(name, capacity, "stand-in"); });
}

EXPORT int cuDevicePrimaryCtxRetain(void** context, int device) {
  return driver_call(__func__, [&](Lock&) {
    primaries[gpu_of(device)].retained = true;
    *context = &primaries[gpu_of(device)];
  });
}

EXPORT int cuCtxPushCurrent_v2(void* context) {
  return driver_call("cuCtxPushCurrent", [&](Lock&) {
    insist(depth < int(std::size(stack)), "contexts pushed and never popped");
    stack[depth] = checked(context), ++depth;
  });
}

EXPORT int cuCtxPopCurrent_v2(void** context) {
  return driver_call("cuCtxPopCurrent", [&](Lock&) { current_gpu(), *context = stack[--depth]; });
}

EXPORT int cuCtxGetCurrent(void** context) {
  return driver_call(__func__, [&](Lock&) { *context = depth ? stack[depth - 1] : nullptr; });
}

EXPORT int cuDeviceCanAccessPeer(int* can, int device, int peer) {
  return driver_call(__func__,
                     [&](Lock&) { *can = device != peer && connected(gpu_of(device), gpu_of(peer)); });
}

EXPORT int cuCtxEnablePeerAccess(void* peer, unsigned flags) {
  return unsafe_call(__func__, [&](Lock&) {
    const int gpu = current_gpu(), owner = checked(peer) - primaries;
    insist(flags == 0, "flags must be 0");
    insist(gpu != owner, "a device is not its own peer", kInvalidDevice);
    if (!connected(gpu, owner)) throw Failure{kNoPeerAccess, "the devices are not connected"};
    if (state().reaches[gpu][owner]) throw Failure{kPeerAccessIsOn, "already enabled"};
    state().reaches[gpu][owner] = true;
  });
}

EXPORT int cuCtxSynchronize() { return forbidden(__func__, "whole device synchronised"); }
EXPORT int cuDevicePrimaryCtxReset_v2(int) { return forbidden(__func__, "torn down under torch"); }
EXPORT int cuDevicePrimaryCtxSetFlags_v2(int, unsigned) {
  return forbidden(__func__, "torch's flags changed");
}

}  // namespace standin::cuda
