// A whole back end in one file, like a vendor's: it has its own thread, finishes out of order, and cannot
// cancel. The core keeps its promises over it.
#include "core/cursor.h"
#include "rig.h"

namespace kvflow::testing {
namespace {

constexpr size_t kNbytes = 4 << 20;
constexpr int kWindow = 4;

struct {
  std::atomic<bool> held, failing, source_held;
  std::atomic<int> posted, written, polls, forgotten;
  std::atomic<uint64_t> last_forgotten;
} controls;

class AwkwardMover : public Mover {
 public:
  AwkwardMover(Runtime& runtime, Workers& thread)
      : Mover(runtime, {"awkward", "awkward", Mode::kUnattended, 256 << 10, kWindow}), thread_(thread) {}

  void forget(uint64_t memory) override {
    ++controls.forgotten;
    controls.last_forgotten = memory;
  }
  Status confirm(const Move&) override {
    return controls.source_held ? Status{} : Status{Code::kExpired, "let go"};
  }

 private:
  void post(const Slice& slice) override {
    slices_.push_back(slice);
    ++controls.posted;
    thread_.run([this] { carry_newest(); });
  }

  void carry_newest() {
    const Slice slice = slices_.back();
    slices_.pop_back();
    {
      Monitor::Unlock unlock(runtime_.monitor);
      for (; controls.held; ++controls.polls) std::this_thread::yield();
      const Run from = slice.move->src.cursor(slice.offset).next(slice.nbytes);
      slice.move->dst.cursor(slice.offset).scatter(from.at, from.nbytes);
      ++controls.written;
    }
    landed(slice, controls.failing.exchange(false) ? Status{Code::kDevice, "a slice failed"} : Status{});
  }

  Workers& thread_;
  std::vector<Slice> slices_;
};

class AwkwardEndpoint : public Endpoint {
 public:
  explicit AwkwardEndpoint(Workers& thread) : thread_(thread) {}

  std::string conn_info() const override { return "awkward"; }
  Coverage probe(Reader theirs) override {
    return theirs.skip_if("awkward") ? Coverage::kSome : Coverage::kNone;
  }
  std::shared_ptr<Mover> connect(Link& link, LinkSockets&) override {
    return std::make_shared<AwkwardMover>(link.runtime(), thread_);
  }

 private:
  Workers& thread_;
};

class AwkwardBackend : public Backend {
 public:
  explicit AwkwardBackend(const Context& context) : thread_(context.runtime.monitor, 1) {}

  std::unique_ptr<Endpoint> endpoint() override { return std::make_unique<AwkwardEndpoint>(thread_); }
  void stop() override { thread_.stop(); }

 private:
  Workers thread_;
};

const BackendType kAwkward{"awkward", "awkward", 0, BackendType::make<AwkwardBackend>};

struct Rig {
  Rig() {
    controls.source_held = true;
    controls.posted = controls.written = 0;
    source.fill(7);
    link(receiver, source, {"awkward", "tcp"});
  }

  void let_it_poll() {
    for (const int enough = controls.polls + 1000; controls.polls < enough;) std::this_thread::yield();
  }

  Node source{kNbytes}, receiver{kNbytes};
};

// Ends a held pull in some way, and checks that the end waits for the slices that are out.
template <class Interrupt>
void check_fence(Code expected, Seconds timeout, Interrupt interrupt) {
  Rig rig;
  controls.held = true;
  const Event pull = rig.receiver.pull(rig.source, kNbytes, timeout);
  interrupt(rig, pull);
  rig.let_it_poll();
  CHECK(rig.receiver.core.running(pull.id));
  controls.held = false;
  CHECK(rig.receiver.finish(pull).code == expected);
  CHECK(controls.posted == kWindow && controls.written == kWindow);
}

// Of three registrations that end, the peer hears only of the two that it could know.
void check_forgetting() {
  Rig rig;
  controls.forgotten = controls.last_forgotten = 0;
  Node& owner = rig.source;
  CHECK(owner.finish(owner.core.revoke(owner.grant.grant)).ok());
  owner.register_bytes();
  CHECK(owner.finish(owner.push(rig.receiver, kNbytes)).ok());
  CHECK(owner.finish(owner.core.revoke(owner.grant.grant)).ok());
  owner.register_bytes();
  owner.grant.encoded();
  CHECK(owner.finish(owner.core.revoke(owner.grant.grant)).ok());
  for (const Seconds began = now(); controls.last_forgotten != owner.grant.grant;)
    CHECK(now() - began < kTimeout);
  CHECK(controls.forgotten == 2);
}

}  // namespace

void test_awkward_backend() {
  check_forgetting();
  {
    Rig rig;
    CHECK(rig.receiver.finish(rig.receiver.pull(rig.source, kNbytes)).ok());
    CHECK(rig.receiver.bytes == rig.source.bytes);

    controls.failing = true;
    CHECK(rig.receiver.finish(rig.receiver.pull(rig.source, kNbytes)).code == Code::kDevice);
    CHECK(controls.posted == controls.written);

    controls.source_held = false;
    CHECK(rig.receiver.finish(rig.receiver.pull(rig.source, kNbytes)).code == Code::kExpired);
  }
  check_fence(Code::kPeerLost, kTimeout,
              [](Rig& rig, const Event& pull) { rig.receiver.core.cancel(pull.id); });
  check_fence(Code::kDeadline, 0, [](Rig& rig, const Event&) {
    // Timers fire in order, and a pull behind the full window has no slice to wait for.
    CHECK(rig.receiver.finish(rig.receiver.pull(rig.source, kNbytes, 0)).code == Code::kDeadline);
  });
  check_fence(Code::kPeerLost, kTimeout, [](Rig& rig, const Event&) {
    rig.receiver.core.close_link(rig.receiver.link, Link::lost(), Link::lost());
  });
  check_fence(Code::kNotFound, kTimeout, [](Rig& rig, const Event&) {
    const Event revocation = rig.receiver.core.revoke(rig.receiver.grant.grant);
    rig.let_it_poll();
    CHECK(rig.receiver.core.running(revocation.id));
  });
}

}  // namespace kvflow::testing
