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

  // Its first slices wait for it to be dialed. When it is slow or down, slices do not wait for it.
  enum class State { kNew, kUp, kSlow, kDown };

  struct Path {
    explicit Path(Reactor& reactor) : retry(reactor) {}

    bool takes_slices() const { return state == State::kNew || state == State::kUp; }

    State state = State::kNew;
    int slow_ticks = 0;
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
  void set_state(Ends ends, State state, const Status& why);
  void watch();
  void tick();
  std::shared_ptr<HixlMover> self() { return std::static_pointer_cast<HixlMover>(shared_from_this()); }

  Fabric& fabric_;
  const std::string host_;
  std::shared_ptr<Mover> fallback_;
  std::map<Ends, Path> paths_;
  Timer watchdog_;
  uint64_t polls_seen_ = 0;
  bool watching_ = false, closed_ = false;
};

}  // namespace kvflow::hixl
