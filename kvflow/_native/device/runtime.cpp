#include "device/runtime.h"

namespace kvflow {
namespace {

// Written only while the program loads.
std::vector<DeviceRuntime*>& runtimes() {
  static auto& all = *new std::vector<DeviceRuntime*>;
  return all;
}

std::atomic<uint64_t> events_recorded;

}  // namespace

DeviceRuntime::Registration::Registration(DeviceRuntime& runtime) {
  runtimes().push_back(&runtime);
  Counters::add_transport(runtime.kind());
}

DeviceRuntime& runtime_of(Device device) {
  for (DeviceRuntime* runtime : runtimes()) {
    if (runtime->kind() == device.kind()) return *runtime;
  }
  throw Failure(Code::kDevice, "memory on device " + device.name() + " is not supported");
}

Device locate(uint64_t address) {
  for (DeviceRuntime* runtime : runtimes()) {
    if (const Device found = runtime->locate(address); !found.kind().empty()) return found;
  }
  return {};
}

bool enable_peer_access(Device device, Device source) {
  bool enabled = device == source;
  if (!enabled && device.kind() == source.kind())
    attempt([&] { enabled = runtime_of(device).enable_peer_access(device.index(), source.index()); });
  return enabled;
}

StreamEvent::StreamEvent(Device device, uint64_t stream)
    : device(device),
      stream(stream),
      handle(runtime_of(device).record_event(device.index(), stream)),
      number(++events_recorded) {}

}  // namespace kvflow
