// Initialisation, each thread's context, and access between devices.
#include "state.h"

namespace standin {
namespace {

char contexts[kDevices];  // Their addresses are the handles.
thread_local int current = -1;

void check_device(int device) {
  insist(state().initialised, "call before aclInit", kUninitialised);
  if (device < 0 || device >= kDevices) throw Failure{kBadDevice, "no such device"};
}

}  // namespace

int current_device() {
  insist(current >= 0, "no context on this thread", kNoContext);
  return current;
}

// So that the harness's own calls do not lend kvflow a context.
EXPORT void standin_forget_context() { current = -1; }

EXPORT int aclInit(const char*) {
  return call(__func__, [](Lock&) {
    if (state().initialised) throw Failure{kRepeatedInit, "already initialised"};
    state().initialised = true;
  });
}

EXPORT int aclFinalize() {
  return call(__func__, [](Lock&) { violate("torn down under torch"); });
}

EXPORT int aclrtResetDevice(int32_t) {
  return call(__func__, [](Lock&) { violate("torn down under torch"); });
}

EXPORT int aclrtSynchronizeDevice() {
  return call(__func__, [](Lock&) { violate("whole device synchronised"); });
}

EXPORT int aclrtGetDeviceCount(uint32_t* count) {
  return call(__func__, [&](Lock&) { *count = kDevices; });
}

EXPORT int aclrtSetDevice(int32_t device) {
  return call(__func__, [&](Lock&) {
    check_device(device);
    current = device;
  });
}

EXPORT int aclrtGetCurrentContext(void** context) {
  return call(__func__, [&](Lock&) {
    if (current < 0) throw Failure{kNoContext, "no context on this thread"};
    *context = &contexts[current];
  });
}

EXPORT int aclrtSetCurrentContext(void* context) {
  return call(__func__, [&](Lock&) {
    int device = 0;
    while (device < kDevices && context != &contexts[device]) ++device;
    insist(device < kDevices, "unknown context", kNoContext);
    current = device;
  });
}

EXPORT int aclrtDeviceCanAccessPeer(int32_t* can, int32_t device, int32_t peer) {
  return call(__func__, [&](Lock&) {
    check_device(device);
    check_device(peer);
    insist(device != peer, "a device is not its own peer");
    *can = !state().settings["no_peer_access"];
  });
}

EXPORT int aclrtDeviceEnablePeerAccess(int32_t peer, uint32_t flags) {
  return call(__func__, [&](Lock&) {
    check_device(peer);
    insist(current_device() != peer, "a device is not its own peer");
    insist(flags == 0, "peer access flags must be 0");
    if (state().settings["no_peer_access"]) throw Failure{kUnsupported, "the devices are not connected"};
    state().reaches[current][peer] = true;
  });
}

}  // namespace standin
