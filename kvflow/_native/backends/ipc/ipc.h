// Device to device on one host: the receiver imports the source's memory, and copies on its own stream.
#pragma once

#include "backends/ipc/exports.h"
#include "core/job_mover.h"
#include "staging/leg.h"

namespace kvflow {

struct IpcSlice {
  std::shared_ptr<Leg> leg;  // Null while the import is being opened.
};

class IpcMover : public JobMover<IpcSlice> {
 public:
  IpcMover(Link& link, Devices& devices, Exports& exports, std::shared_ptr<PeerFiles> files)
      : JobMover(link.runtime(), {"ipc", "local", Mode::kOneSided, StagingPools::kPinnedNbytes, 4}),
        link_(&link),
        devices_(devices),
        exports_(exports),
        staged_(link.router().staging()),
        files_(std::move(files)) {}

  bool supports(Device src, Device dst) const override {
    return !src.on_host() && !dst.on_host() && src.kind() == dst.kind();
  }
  bool attach(Move& move) override;
  void called(uint64_t id, uint8_t verb, Reader& body) override;
  void forget(uint64_t memory) override;
  void drain() override;
  void close() override;

 private:
  // A peer's registration, as one of our devices sees it. It is closed with its last use.
  struct View {
    explicit View(DeviceContext& context) : handles(context) {}

    IpcHandles handles;
    // The owner closes its export when the link ends, and the import must be closed before that.
    std::shared_ptr<void> bye_delay;
    std::shared_ptr<LivenessPipe> pipe;
    uint64_t claim = 0;
    bool opening = true;
    std::shared_ptr<const Memory> theirs;  // As the peer first described it.
    std::shared_ptr<const Memory> memory;  // Null if it cannot be imported.
  };
  using Key = std::pair<uint64_t, int>;  // The peer's memory, and the index of our device.

  void begin(const JobPointer& job) override;
  void interrupt(const JobPointer& job) override { job->leg ? job->leg->stop() : landed(remove(*job)); }

  std::shared_ptr<View> view_for(const Move& move);
  void import(std::shared_ptr<View> view, Device device, Reader& reply);
  void opened(View& view, const Status& status);
  std::shared_ptr<IpcMover> self() { return std::static_pointer_cast<IpcMover>(shared_from_this()); }

  Link* link_;  // Null once it has ended.
  Devices& devices_;
  Exports& exports_;
  std::shared_ptr<Mover> staged_;  // Takes the slices of memory that cannot be imported.
  std::shared_ptr<PeerFiles> files_;
  std::shared_ptr<LivenessPipe> pipe_;  // From the first import until the link ends.
  std::map<Key, std::shared_ptr<View>> views_;
  bool draining_ = false;
};

}  // namespace kvflow
