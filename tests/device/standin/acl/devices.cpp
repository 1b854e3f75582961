// Initialisation, each thread's context, and access between devices.
#include <set>
#include <utility>

#include "acl.h"

namespace standin {
namespace {

bool initialised = false;
// Their addresses are the handles, and each holds its device.
int defaults[kDevices] = {0, 1};
auto& made = *new std::set<void*>;
thread_local int* current = nullptr;

bool is_default(const void* context) { return context >= defaults && context < defaults + kDevices; }

void check_device(int device) {
  insist(initialised, "call before aclInit", kUninitialised);
  if (device < 0 || device >= kDevices) throw Failure{kBadDevice, "no such device"};
}

}  // namespace

void* current_context() {
  insist(is_default(current) || made.count(current), "no context on this thread", kNoContext);
  return current;
}

int current_device() { return *static_cast<int*>(current_context()); }

bool in_default_context() { return is_default(current_context()); }

// So that the harness's own calls do not lend kvflow a context.
EXPORT void standin_forget_context() { current = nullptr; }

EXPORT const char* aclGetRecentErrMsg() {
  thread_local std::string reply;
  reply = std::exchange(recent_error(), {});
  return reply.empty() ? nullptr : reply.c_str();
}

EXPORT int aclInit(const char*) {
  return call(__func__, [](Lock&) {
    if (initialised) throw Failure{kRepeatedInit, "already initialised"};
    initialised = true;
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
    current = &defaults[device];
  });
}

EXPORT int aclrtCreateContext(void** context, int32_t device) {
  return call(__func__, [&](Lock&) {
    check_device(device);
    made.insert(*context = current = new int(device));  // Never freed, so a stale handle is noticed.
    ++state().gauges["contexts"];
  });
}

EXPORT int aclrtDestroyContext(void* context) {
  return call(__func__, [&](Lock&) {
    insist(made.erase(context), "unknown context", kNoContext);
    --state().gauges["contexts"];
  });
}

EXPORT int aclrtGetCurrentContext(void** context) {
  return call(__func__, [&](Lock&) {
    if (!current) throw Failure{kNoContext, "no context on this thread"};
    *context = current;
  });
}

EXPORT int aclrtSetCurrentContext(void* context) {
  return call(__func__, [&](Lock&) {
    insist(is_default(context) || made.count(context), "unknown context", kNoContext);
    current = static_cast<int*>(context);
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
    state().reaches[*current][peer] = true;
  });
}

}  // namespace standin
