// NVIDIA GPUs: what any thread may ask of the driver.
#include "device/cuda/context.h"
#include "device/cuda/on_device.h"

namespace kvflow::cuda {
namespace {

// An event that is recorded during a capture becomes a node of the graph, and never completes.
void refuse_if_capturing(void* stream) {
  int status = kNotCapturing;
  const int code = library().cuStreamIsCapturing(stream, &status);
  if (code != kWouldJoinCapture) check(code, "marking the caller's stream");
  if (code == kWouldJoinCapture || status != kNotCapturing) {
    throw Failure(Code::kInvalid,
                  "the stream is part of a graph that is being captured, and a transfer cannot be; "
                  "call outside the capture, or name another stream");
  }
}

class CudaRuntime final : public DeviceRuntime {
  const char* kind() const override { return kKind; }
  Device locate(uint64_t address) override { return cuda::locate(address); }
  std::unique_ptr<DeviceContext> open(int index) override { return std::make_unique<Context>(index); }

  bool enable_peer_access(int index, int peer) override {
    const OnDevice there(index);
    const PrimaryContext theirs = primary_context(peer);
    int can = 0;
    check(library().cuDeviceCanAccessPeer(&can, primary_context(index).device, theirs.device),
          "asking for peer access");
    if (!can) return false;
    if (const int code = library().cuCtxEnablePeerAccess(theirs.handle, 0); code != kPeerAccessIsOn)
      check(code, "enabling peer access");
    return true;
  }

  std::shared_ptr<void> record_event(int index, uint64_t stream) override {
    const OnDevice there(index);
    refuse_if_capturing(reinterpret_cast<void*>(stream));
    const auto event = new_event(index);
    check(library().cuEventRecord(event.get(), reinterpret_cast<void*>(stream)),
          "marking the caller's stream");
    return event;
  }

  void wait_for_event(int index, void* event) override {
    const OnDevice there(index);
    check(library().cuEventSynchronize(event), "waiting for the caller's stream");
  }
};

CudaRuntime runtime;
const DeviceRuntime::Registration registration(runtime);

}  // namespace
}  // namespace kvflow::cuda
