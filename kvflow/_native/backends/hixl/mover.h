// The `hixl` transport: staging in device buffers, with a HIXL READ between the source's and ours.
#pragma once

#include "backends/hixl/connection.h"
#include "staging/staged.h"

namespace kvflow::hixl {

// What HIXL cannot carry is staged through the host, and the link says so.
class HixlMover final : public StagedMover {
 public:
  // `host` is an address of ours that the peer can reach.
  HixlMover(Fabric& fabric, Link& link, std::string host);

  bool supports(Device src, Device dst) const override { return is_npu(src) && is_npu(dst); }
  bool usable() const override;
  bool attach(Move& move) override;
  void called(uint64_t id, uint8_t verb, Reader& body) override;
  void close() override;

  static bool is_npu(Device device) { return !device.on_host() && device.kind() == acl::kKind; }

 private:
  using Ends = std::pair<Device, Device>;  // The peer's, and ours.

  // Its first slices wait for it to be dialed. Once it has failed, it is dialed again with none waiting.
  struct Path {
    explicit Path(Reactor& reactor) : retry(reactor) {}

    enum class State { kNew, kUp, kDown } state = State::kNew;
    std::shared_ptr<Connection> connection;
    std::vector<JobPointer> waiting;
    Timer retry;
    Seconds backoff = 1;  // Never reset, since a path that fails again and again retires buffers each time.
  };

  static Ends ends_of(const Move& move) { return {move.src.device(), move.dst.device()}; }

  bool packs(const End&) const override { return true; }
  Pool* incoming(const Move& move) override { return &fabric_.buffers(move.dst.device()).pools.incoming; }
  Pool& outgoing(Device src) override { return fabric_.buffers(src).pools.outgoing; }
  Mover& wire(const Job& job, Leg& leg) override;
  void wire_failed(const JobPointer& job, const Status& why) override;
  void begin(const JobPointer& job) override;

  void dial(Ends ends);
  void connect(Ends ends, Instance& instance, Reader& reply);
  void path_changed(Ends ends, const Status& status);
  std::shared_ptr<HixlMover> self() { return std::static_pointer_cast<HixlMover>(shared_from_this()); }

  Fabric& fabric_;
  const std::string host_;
  std::shared_ptr<Mover> fallback_;
  std::map<Ends, Path> paths_;  // Emptied when the link ends.
};

}  // namespace kvflow::hixl
