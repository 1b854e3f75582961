// Device to device on one host: the receiver imports the source's memory, and copies on its own stream.
#pragma once

#include "device/npus.h"
#include "staging/leg.h"

namespace kvflow {

class IpcMover : public Mover {
 public:
  // `staged` takes the slices of memory that cannot be imported.
  IpcMover(Link& link, Depot& depot, std::shared_ptr<Mover> staged, bool same_process)
      : Mover(link.runtime(), {"ipc", "local", Mode::kOneSided, Accelerator::kBufferNbytes, 4}),
        link_(&link),
        depot_(depot),
        staged_(std::move(staged)),
        same_process_(same_process) {}

  bool supports(Device src, Device dst) const override { return !src.on_host() && !dst.on_host(); }
  bool attach(Move& move) override;
  void called(uint64_t id, uint8_t verb, Reader& body) override;
  void forget(uint64_t memory) override;
  void drain() override;
  void close() override;

 private:
  // A peer's registration, as one of our devices sees it. It is closed with its last use.
  struct View {
    IpcKeys keys;
    // The owner closes its export when the link ends, and ACL wants the import closed before that.
    std::shared_ptr<void> farewell_delay;
    std::shared_ptr<LivenessPipe> lifeline;
    uint64_t claim = 0;
    bool opening = true;
    std::shared_ptr<const Memory> memory;  // Null if it cannot be imported.
  };
  struct Job {
    Slice slice;
    std::shared_ptr<View> view;
    std::shared_ptr<Leg> leg;
  };
  using Key = std::pair<uint64_t, int>;

  void post(const Slice& slice) override;
  void fence(Move& move) override;

  std::shared_ptr<View> view_for(const Move& move);
  void import(std::shared_ptr<View> view, std::shared_ptr<const Memory> theirs, int device, Reader& reply);
  void opened(View& view);
  void start(std::list<Job>::iterator job);
  Npus& npus() const { return static_cast<Npus&>(*depot_.accelerator); }
  std::shared_ptr<IpcMover> self() { return std::static_pointer_cast<IpcMover>(shared_from_this()); }

  Link* link_;  // Null once it has ended.
  Depot& depot_;
  std::shared_ptr<Mover> staged_;
  const bool same_process_;
  std::shared_ptr<LivenessPipe> lifeline_;  // From the first import until the link ends.
  std::map<Key, std::shared_ptr<View>> views_;
  std::list<Job> jobs_;
  bool draining_ = false;
};

}  // namespace kvflow
