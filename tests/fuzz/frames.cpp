// Whatever a peer sends, the core neither crashes, hangs nor leaks, and touches only memory that it opened.
//
// An input is a byte that chooses the link, then steps. A mark divides them, so that an insertion spoils
// none.
#include "backends/rdma/keys.h"
#include "seeds.h"
#include "stage.h"
#include "store/fields.h"

namespace kvflow::testing {
namespace {

constexpr std::string_view kMark = "\xf5\x7e\x9d";
constexpr int kMaxSteps = 24;

enum Setup : char { kTcp = 0, kLocal = 1, kDialed = 2, kWithNode = 4 };

enum class Step : uint8_t {
  // What the peer does.
  kFrame,
  kBytes,
  kLaneBytes,
  kLaneFlood,
  kLaneRead,
  // What this end does, so that there is something to answer or to cut short.
  kPull,
  kPush,
  kCall,
  kIssue,
  kRevoke,
  kCancel,
  kUnlink,
  kWait,
  // Payloads that are read apart from a link, or only with a device.
  kConnInfo,
  kKeys,
};

// Eight-byte names for numbers that differ from run to run.
constexpr std::string_view kOrdinary = "@ordinar", kShared = "@shared_", kSharedId = "@shar_id",
                           kSharedFd = "@shar_fd";

uint64_t word(std::string_view name) { return Reader(name).get<uint64_t>(); }

std::string with_numbers(std::string bytes, const FarEnd& far) {
  const SegmentName shared = far.shared.name();
  for (const auto& [name, number] : {std::pair(kOrdinary, uint64_t(far.ordinary.data())),
                                     {kShared, shared.address},
                                     {kSharedId, shared.id},
                                     {kSharedFd, shared.fd}}) {
    for (size_t at = 0; (at = bytes.find(name, at)) != bytes.npos;)
      std::memcpy(&bytes[at], &number, sizeof number);
  }
  return bytes;
}

void take(Stage& stage, Step step, Reader in) {
  Core& core = stage.core;
  Stream& stream = stage.far.channel->stream();
  const int lane = stage.far.lane.far.get();
  static char flood[kRegionNbytes];
  switch (step) {
    case Step::kFrame:
      return void(stream.write(Buffer().put_text(in.rest()).view()));
    case Step::kBytes:
      return void(stream.write(in.rest()));
    case Step::kLaneBytes: {
      const std::string_view bytes = in.rest();
      return void(send(lane, bytes.data(), bytes.size(), MSG_DONTWAIT | MSG_NOSIGNAL));
    }
    case Step::kLaneFlood:
      return void(send(lane, flood, std::min<uint64_t>(in.get<uint32_t>(), sizeof flood),
                       MSG_DONTWAIT | MSG_NOSIGNAL));
    case Step::kLaneRead:
      return void(recv(lane, flood, sizeof flood, MSG_DONTWAIT));
    case Step::kPull:
    case Step::kPush: {
      // The peer described its memory, and so shaped the plan for it.
      RecentPatterns recent;
      const End theirs{MemoryDescriptor::decode(in), Plan::decode(in, recent)};
      const Core::Own ours{kRegion, first(theirs.plan.nbytes())};
      const std::string notification(in.rest());
      return stage.track(step == Step::kPull ? core.pull(stage.link, theirs, ours, notification, kNever)
                                             : core.push(stage.link, ours, theirs, notification, kNever));
    }
    case Step::kCall:
      return stage.track(core.call(stage.link, in.get<Call>(), "", kNever));
    case Step::kIssue:
      return stage.issue("late", in.get<uint8_t>() % 2);
    case Step::kRevoke:
      return stage.revoke(in.get<uint8_t>());
    case Step::kCancel: {
      if (stage.pending.empty()) return;
      return core.cancel(*std::next(stage.pending.begin(), in.get<uint8_t>() % stage.pending.size()));
    }
    case Step::kUnlink:
      return stage.track(core.unlink(stage.link, kNever));
    case Step::kWait:
      return stage.wait_for_worker();
    case Step::kConnInfo:
      return void(probe(*stage.open("local"), in.rest()));
    case Step::kKeys: {
      const size_t nics = 1 + in.get<uint8_t>();
      const Keys keys = Keys::decode(in, nics);
      size_t last = 0;
      for (const uint64_t address : in.get_array<uint64_t>()) {
        const uint32_t key = keys.find(address, nics - 1, last);
        CHECK(last < keys.ranges.size() && key == keys.keys.at((nics - 1) * keys.ranges.size() + last));
      }
    }
  }
}

Status perform(char setup, std::string_view steps) {
  Stage stage(setup & kLocal, setup & kDialed);
  if (setup & kWithNode) stage.open_node();
  for (int count = 0; count < kMaxSteps && !steps.empty(); ++count) {
    const std::string step = with_numbers(std::string(steps.substr(0, steps.find(kMark))), stage.far);
    steps.remove_prefix(std::min(steps.size(), step.size() + kMark.size()));
    if (step.empty()) continue;
    stage.note(attempt([&] { take(stage, Step(step[0]), Reader(std::string_view(step).substr(1))); }));
    stage.settle();
  }
  return stage.refusal;
}

// The rest writes seeds.

void put(Buffer& out, const std::string& bytes) { out.put_raw(bytes); }
void put(Buffer& out, const char* text) { out.put_text(text); }
void put(Buffer& out, const Plan& plan) { plan.encode(out); }
void put(Buffer& out, const MemoryDescriptor& descriptor) { descriptor.encode(out); }
void put(Buffer& out, const Status& status) { put_status(out, status); }
template <class Value>
void put(Buffer& out, const std::vector<Value>& values) {
  out.put_array(values);
}
template <class Value>
void put(Buffer& out, const Value& value) {
  out.put(value);
}

template <class... Fields>
std::string step(Step kind, const Fields&... fields) {
  Buffer out;
  out.put(kind);
  (put(out, fields), ...);
  return std::string(out.put_raw(kMark).view());
}

template <class... Fields>
std::string frame(Frame type, uint64_t id, const Fields&... fields) {
  return step(Step::kFrame, type, id, fields...);
}

Plan blocks(std::vector<uint32_t> ids) {
  const Piece whole{0, 0, 0, kBlockNbytes, kBlockNbytes, 0, {}};
  const Piece heads{1, 2, 0, 8, kBlockNbytes, 0, {{2, 8}, {4, 16}}};
  Plan plan;
  plan.add(std::make_shared<Pattern>(std::vector{whole, heads}, 1), std::move(ids));
  return plan;
}

Plan scattered(int64_t runs) {
  Plan plan;
  plan.add(std::make_shared<Pattern>(std::vector{Piece{0, 1, 0, 64, 0, 0, {{runs, 72}}}}, 1), {0});
  return plan;
}

MemoryDescriptor descriptor(bool shared, Device device = {}) {
  const SegmentName segment{word(kSharedId), word(kShared), kRegionNbytes, int64_t(word(kSharedFd))};
  const Tensor tensor{word(shared ? kShared : kOrdinary), 0, kRegionNbytes, shared ? segment : SegmentName{}};
  return {1, 1, std::make_shared<Memory>(1 + shared, kBlocks, std::vector{tensor, tensor}, device)};
}

Seeds store_seeds() {
  using store::Verb;
  const std::vector<store::Key> keys{{1, 2}, {3, 4}};
  const std::vector<uint64_t> all, family{7};
  const auto ask = [](uint64_t id, Verb verb, auto... rest) {
    const bool claims = verb == Verb::kRead || verb == Verb::kWrite || verb == Verb::kReserve;
    return frame(Frame::kCall, id, claims ? Call::kStoreClaim : Call::kStore, kNodeName, verb, rest...);
  };
  const auto write = [&](uint64_t id, uint64_t sender, std::vector<store::Key> keys, uint64_t nbytes) {
    const std::string label(Buffer().put_text("ab").put_text("ac").view());
    return ask(id, Verb::kWrite, sender, 0.0, 60.0, 5ul, 7ul, "a format", keys, std::vector{nbytes},
               std::vector{0.0, 1.0}, std::vector{-1, store::kTopRank}, std::vector{'\2'}, std::vector{9ul},
               uint32_t(label.size()), label);
  };
  const auto reserve = [&](uint64_t id) {
    return ask(id, Verb::kReserve, '\1', 60.0, 1.0, '\1', keys, std::vector{200ul}, "");
  };
  const std::string put = std::string{kWithNode} + write(1, 0, keys, 200) +
                          frame(Frame::kPush, 3, kFirstLoan, first(8), Protocol::kInline, 0ul) +
                          ask(5, Verb::kCommit, 1ul);
  return {
      {"store-get", put + ask(7, Verb::kLookUp, '\1', family, keys) + ask(9, Verb::kDescribe, 5ul) +
                        ask(11, Verb::kRead, '\0', 0.0, 60.0, 5ul, keys) +
                        frame(Frame::kPull, 13, kFirstLoan + 1, first(8), Protocol::kInline) +
                        ask(15, Verb::kRemove, 1ul, all, keys, all) + frame(Frame::kEnd, 11, Status{})},
      {"store-copy", put + ask(7, Verb::kScan, 0u, '\0') + ask(9, Verb::kList, std::vector{1u, 2u}) +
                         ask(19, Verb::kSetState, '\0', '\0', '\0', 0.0, family) +
                         write(11, 7, {{5, 6}, {1, 2}}, 10) + ask(13, Verb::kCommit, 11ul) +
                         ask(15, Verb::kFlush) + ask(17, Verb::kSetState, '\1', '\1', '\1', 1.0, all)},
      {"store-drafts", std::string{kWithNode} + reserve(1) + reserve(3) +
                           ask(5, Verb::kSettle, 1ul, 9ul, std::vector{0u, 1u}, std::vector{'\2', '\1'}) +
                           ask(7, Verb::kSpoil, keys) +
                           ask(9, Verb::kSettle, 3ul, 9ul, std::vector{0u}, std::vector{'\1'})},
      {"store-catch-up", put + ask(7, Verb::kLeased, 5.0, keys) + ask(9, Verb::kLabels, 0u, 0ul, "a") +
                             ask(11, Verb::kKnown) + ask(13, Verb::kSupersede, keys, std::vector{8ul, 10ul}) +
                             ask(15, Verb::kApply, 1e10, 2ul, family, keys) +
                             ask(17, Verb::kUnheard, 7ul, 0ul, all) + ask(19, Verb::kClear, 0u, 1e10, "")},
  };
}

}  // namespace

Status play(std::string_view input) {
  if (input.empty()) return {};
  const int64_t alive = Counted::alive();
  const Status refusal = perform(input[0], input.substr(1));
  CHECK(Counted::alive() == alive);
  return refusal;
}

Seeds seeds() {
  constexpr uint64_t kBlock = 2 * kBlockNbytes, kLarge = 1100 * 64;
  const std::string tcp{kTcp}, local{kLocal}, payload(kBlock, 'x');
  const auto end = [](uint64_t id, auto... rest) { return frame(Frame::kEnd, id, Status{}, rest...); };
  const auto call = [](uint64_t id, Call kind, auto... rest) {
    return frame(Frame::kCall, id, kind, rest...);
  };
  const std::string wait = step(Step::kWait);
  const auto want = [&](uint64_t id, uint64_t nbytes) {
    return frame(Frame::kWant, id, 0ul, nbytes, 0u) + wait;
  };
  const auto slice = [&](uint32_t nbytes) {
    return step(Step::kLaneBytes, '\1') + step(Step::kLaneFlood, nbytes) + wait;
  };
  const auto fetch = [&](uint64_t id, const char* key, ReaderId reader) {
    return call(id, Call::kClaim, ClaimRequest{key, reader, {}}.encode());
  };
  const auto deliver = [&](uint64_t id, const std::vector<Manifest>& brought) {
    return call(id, Call::kClaim, ClaimRequest{"slot", {}, brought}.encode());
  };
  const std::string beat = std::string(Buffer().put(9u).put(Frame::kBeat).put(0ul).view());
  const std::string read = step(Step::kLaneRead);
  Seeds seeds{
      {"inline", tcp + frame(Frame::kPull, 1, kReadable, blocks({0, 3}), Protocol::kInline) +
                     frame(Frame::kPush, 3, kWritable, blocks({2}), Protocol::kInline, payload)},
      {"served", tcp + frame(Frame::kPull, 1, kRegion, first(kLarge), Protocol::kRequested) +
                     want(1, kLarge) + read + frame(Frame::kHave, 1) + step(Step::kRevoke, uint8_t{kRegion})},
      {"packed", tcp + frame(Frame::kPull, 1, kRegion, scattered(1100), Protocol::kRequested) +
                     call(3, Call::kBackend, "staging", '\0', 1ul, 0ul, kLarge) + wait + want(3, kLarge) +
                     read + end(3) + want(1, 100) + frame(Frame::kHave, 1)},
      {"pushed",
       tcp + frame(Frame::kPush, 1, kRegion, scattered(1100), Protocol::kRequested) + slice(kLarge)},
      {"pulling", tcp + step(Step::kPull, descriptor(false), blocks({1}), "note") + end(2, payload) + end(2) +
                      step(Step::kPull, descriptor(false), first(kLarge)) + slice(kLarge) + end(4)},
      {"pushing", tcp + step(Step::kPush, descriptor(false), blocks({1})) + end(2, std::string("tcp")) +
                      step(Step::kPush, descriptor(false), first(kLarge)) + want(4, kLarge) + read + end(4)},
      {"from-a-device", tcp +
                            frame(Frame::kPush, 1, kWritable, blocks({2}), Protocol::kDescribed,
                                  descriptor(false, {"npu", 0}), blocks({0})) +
                            end(2, 5ul, descriptor(false)) + slice(kBlock)},
      {"pulling-a-device", local + step(Step::kPull, descriptor(false, {"npu", 0}), blocks({0})) +
                               end(4, 5ul, descriptor(true)) + end(2)},
      {"calls", std::string{kDialed} + call(2, Call::kMessage, "hello") + call(4, Call::kQuery, "what") +
                    step(Step::kCall, Call::kQuery) + end(3, "this") + step(Step::kBytes, beat.substr(0, 6)) +
                    step(Step::kBytes, beat.substr(6), beat)},
      {"offer", tcp + fetch(1, "offer", {0, 2}) + call(3, Call::kRenew, "offer", 5.0) +
                    frame(Frame::kPull, 5, kOffer, blocks({1, 2}), Protocol::kInline) + end(1) +
                    call(7, Call::kWaive, "offer", ReaderId{1, 2}, '\0')},
      {"early", tcp + fetch(1, "late", {0, 2}) + call(3, Call::kRenew, "late", 5.0) +
                    call(5, Call::kWaive, "late", ReaderId{1, 2}, '\0') + step(Step::kIssue, '\0') + end(1)},
      {"reservation", tcp + deliver(1, manifests({0, 1 << 20, 0, 8}, {1, 2}, 1)) +
                          deliver(3, manifests({0, 1 << 20, 0, 8}, {1}, 2)) +
                          deliver(5, manifests({1 << 20, kWhole.head_end, 0, 8}, {1, 2})) +
                          frame(Frame::kPush, 7, kReservation, blocks({1}), Protocol::kInline, payload) +
                          call(9, Call::kArrived, 1ul) + end(3) + end(5) +
                          deliver(11, manifests(kWhole, {1}))},
      {"drained", local + step(Step::kUnlink) + frame(Frame::kDrain, 0) + frame(Frame::kDrained, 0)},
      {"bye", tcp + step(Step::kCancel, '\7') + frame(Frame::kBye, 0, Link::unlinked())},
      {"keys", tcp + step(Step::kKeys, '\0', std::vector<Keys::Range>{{0, 9}, {20, 30}}, std::vector{1u, 2u},
                          0, std::vector{25ul, 3ul})},
  };
  for (const bool shared : {false, true}) {
    seeds[shared ? "mapped" : "read"] = local +
                                        frame(Frame::kPush, 1, kWritable, blocks({2}), Protocol::kDescribed,
                                              descriptor(shared), blocks({0})) +
                                        step(Step::kPull, descriptor(shared), scattered(1100)) + wait +
                                        frame(Frame::kForget, 1 + shared);
  }
  const SegmentName segment = descriptor(true).memory->tensors[0].segment;
  seeds["conn-info"] =
      tcp + step(Step::kConnInfo, segment, SegmentName{1, 0, RingStream::segment_nbytes(), 0});
  seeds.merge(store_seeds());
  return seeds;
}

}  // namespace kvflow::testing

// The core yields while it spins for a peer. On a busy machine each yield would cost an input milliseconds.
extern "C" int sched_yield() { return 0; }
