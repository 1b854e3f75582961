// The core keeps its promises over a mover like a vendor's: polled, out of order, and unable to cancel.
#include "core/cursor.h"
#include "rig.h"

namespace kvflow::testing {
namespace {

constexpr size_t kNbytes = 4 << 20;
constexpr int kWindow = 4;

struct Controls {
  std::atomic<bool> held{false}, failing{false}, source_held{true};
  std::atomic<int> posted{0}, written{0}, polls{0};
};

class AwkwardMover : public Mover {
 public:
  AwkwardMover(Runtime& runtime, Controls& controls)
      : Mover(runtime, {"awkward", 256 << 10, kWindow, Reach::kAlone, /*polled=*/true}),
        controls_(controls) {}

  bool attach(Move&) override { return true; }
  Status confirm(const Move&) override {
    return controls_.source_held ? Status{} : Status{Code::kExpired, "let go"};
  }

 private:
  void post(const Slice& slice) override {
    slices_.push_back(slice);
    ++controls_.posted;
  }

  void poll() override {
    ++controls_.polls;
    if (controls_.held || slices_.empty()) return;
    const Slice slice = slices_.back();
    slices_.pop_back();
    const End &src = slice.move->src, &dst = slice.move->dst;
    const Run from = Cursor(src.plan, src.descriptor.memory->bases, slice.offset).next(slice.nbytes);
    Cursor(dst.plan, dst.descriptor.memory->bases, slice.offset).scatter(from.at, from.nbytes);
    ++controls_.written;
    landed(slice, controls_.failing.exchange(false) ? Status{Code::kDevice, "a slice failed"} : Status{});
  }

  Controls& controls_;
  std::vector<Slice> slices_;
};

struct Rig {
  Rig() {
    source.fill(7);
    SocketPair sockets;
    receiver.link = receiver.core.link(kDialer, [&](Link& link) {
      link.add(std::make_shared<AwkwardMover>(link.runtime(), controls));
      return std::make_unique<SocketStream>(link.runtime().reactor.poller(), Socket(std::move(sockets.near)));
    });
    source.link = wire_link(source.core, kListener, sockets.far.get(), {}, nullptr);
  }

  void let_it_poll() {
    for (const int enough = controls.polls + 1000; controls.polls < enough;) std::this_thread::yield();
  }

  Controls controls;
  Node source{kNbytes}, receiver{kNbytes};
};

// Ends a held pull in some way, and checks that the end waits for the slices that are out.
template <class Interrupt>
void check_fence(Code expected, Seconds timeout, Interrupt interrupt) {
  Rig rig;
  rig.controls.held = true;
  const Event pull = rig.receiver.pull(rig.source, kNbytes, timeout);
  interrupt(rig, pull);
  rig.let_it_poll();
  CHECK(rig.receiver.core.running(pull.id));
  rig.controls.held = false;
  CHECK(rig.receiver.finish(pull).code == expected);
  CHECK(rig.controls.posted == kWindow && rig.controls.written == kWindow);
}

}  // namespace

void test_awkward_mover() {
  {
    Rig rig;
    CHECK(rig.receiver.finish(rig.receiver.pull(rig.source, kNbytes)).ok());
    CHECK(rig.receiver.bytes == rig.source.bytes);

    rig.controls.failing = true;
    CHECK(rig.receiver.finish(rig.receiver.pull(rig.source, kNbytes)).code == Code::kDevice);
    CHECK(rig.controls.posted == rig.controls.written);

    rig.controls.source_held = false;
    CHECK(rig.receiver.finish(rig.receiver.pull(rig.source, kNbytes)).code == Code::kExpired);
  }
  check_fence(Code::kPeerLost, kPatience,
              [](Rig& rig, const Event& pull) { rig.receiver.core.cancel(pull.id); });
  check_fence(Code::kDeadline, 0, [](Rig&, const Event&) {});
  check_fence(Code::kPeerLost, kPatience, [](Rig& rig, const Event&) {
    rig.receiver.core.close_link(rig.receiver.link, Link::lost(), Link::lost());
  });
  check_fence(Code::kNotFound, kPatience, [](Rig& rig, const Event&) {
    const Event revocation = rig.receiver.core.revoke(rig.receiver.grant.grant);
    rig.let_it_poll();
    CHECK(rig.receiver.core.running(revocation.id));
  });
}

}  // namespace kvflow::testing
