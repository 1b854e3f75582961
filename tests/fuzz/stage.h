// A real core with grants and leases, linked to a peer whose every byte the fuzzer chooses.
#pragma once

#include <sanitizer/asan_interface.h>

#include "../native/rig.h"
#include "backends/local/passed_files.h"
#include "backends/local/ring.h"
#include "handoff/reservation.h"

namespace kvflow::testing {

constexpr uint64_t kBlocks = 4, kBlockNbytes = 64, kCacheNbytes = kBlocks * kBlockNbytes;
// Above the size that travels inside a frame.
constexpr uint64_t kRegionNbytes = 80 << 10;
constexpr Box kWhole{0, uint64_t{1} << 32, 0, 8};

// In the order in which they are made. Each lease's own grant follows.
enum GrantId : uint64_t {
  kRegion = 1,
  kWritable,
  kReadable,
  kPrivateOne,
  kOffered,
  kReserved,
  kNodeMemory = 9
};
constexpr uint64_t kOffer = 7 | uint64_t{1} << 62, kReservation = kOffer + 1, kFirstLoan = kOffer + 3;
constexpr uint64_t kNodeName = 1, kNodeNbytes = kBlocks * store::kGranule;

inline std::vector<Manifest> manifests(Box box, const std::vector<uint64_t>& layers, uint32_t replica = 0) {
  return {{1, replica, box, layers}};
}

// Each tensor is an allocation of its own, so that the sanitizer sees a byte beside it being touched.
class Registration {
 public:
  Registration(Core& core, GrantId id, size_t count, size_t nbytes, uint8_t access, bool written)
      : tensors_(count, std::vector<char>(nbytes, kUntouched)), written_(written) {
    std::vector<Tensor> tensors;
    for (auto& bytes : tensors_) tensors.push_back({uint64_t(bytes.data()), 0, int64_t(nbytes), {}});
    CHECK(core.grant(kBlocks, tensors, access, "a layout").grant == id);
  }

  void forbid() {
    for (auto& bytes : tensors_) ASAN_POISON_MEMORY_REGION(bytes.data(), bytes.size());
  }

  // The kernel's writes pass the sanitizer by.
  ~Registration() {
    for (auto& bytes : tensors_) {
      ASAN_UNPOISON_MEMORY_REGION(bytes.data(), bytes.size());
      CHECK(written_ || bytes == std::vector<char>(bytes.size(), kUntouched));
    }
  }

 private:
  static constexpr char kUntouched = 0x5a;

  std::vector<std::vector<char>> tensors_;
  bool written_;
};

// The peer's end of the link, and memory of its own for a `local` reader to find.
struct FarEnd {
  Monitor monitor;
  Poller poller{monitor};
  GrantTable grant_table;
  Segment shared{kRegionNbytes};
  std::vector<char> ordinary = std::vector<char>(kRegionNbytes);
  SocketPair lane;
  std::optional<Channel> channel;
};

// The end of a `conn_info` of `local`.
constexpr size_t kFromRingOn = sizeof(SegmentName) + sizeof(PassedFiles::Address);

// Offers `local` two segments. The process that it names is always this one, so that no other is looked into.
inline Endpoint::Coverage probe(Endpoint& local, std::string_view segments) {
  const std::string own = local.conn_info();
  return local.probe(
      Reader(own.substr(0, own.size() - kFromRingOn - sizeof(SegmentName)) + std::string(segments)));
}

class Stage {
 public:
  Stage(bool local, bool dialed) {
    add(kRegion, 1, kRegionNbytes, kRead | kWrite, true);
    add(kWritable, 2, kCacheNbytes, kRead | kWrite, true);
    add(kReadable, 2, kCacheNbytes, kRead, false);
    add(kPrivateOne, 2, kCacheNbytes, kPrivate, false).forbid();
    add(kOffered, 2, kCacheNbytes, kPrivate, false);
    add(kReserved, 2, kCacheNbytes, kPrivate, true);
    issue("offer", false);
    issue("slot", true);
    far.grant_table.open(1);
    link = connect(local, {dialed, /*complete=*/false, kNever, kNever, /*grace=*/1e-3});
  }

  // Every operation must end, and only once.
  ~Stage() {
    core.stop();
    collect();
    CHECK(pending.empty());
  }

  void open_node() {
    add(kNodeMemory, 1, kNodeNbytes, kPrivate, true);
    const auto storage = std::make_shared<store::Storage>(kNodeNbytes, store::Disk::Options{});
    core.open_node(kNodeName, storage, kNodeMemory);
  }

  void issue(const std::string& key, bool reservation) {
    const TicketLease::Selection selection{
        reservation ? kReserved : kOffered, {1, 2}, {"a cache", 0, 8, true, {}}};
    const auto wanted = reservation ? manifests(kWhole, {1, 2}) : std::vector<Manifest>();
    track(core.lease(key, {selection}, wanted, kNever, {}));
  }

  // From its end, any touch of the memory is a fault.
  void revoke(uint64_t grant) {
    if (!registrations_.count(grant)) return;
    const Event fence = core.revoke(grant);
    track(fence);
    while (pending.count(fence.id)) wait_for_worker();
    registrations_.at(grant).forbid();
  }

  void track(const Event& submitted) {
    submitted.kind == Event::Kind::kEnded ? note(submitted.status) : void(pending.insert(submitted.id));
  }

  void note(const Status& status) {
    if (refusal.ok()) refusal = status;
  }

  // Has the core hear what was sent, on this thread.
  void settle() {
    core.link_is_open(link);
    collect();
    hear();
  }

  // Returns once the one worker has done what was ready for it.
  void wait_for_worker() {
    open("tcp");  // That is done on the worker.
  }

  std::unique_ptr<Endpoint> open(const std::string& backend) {
    const Event opening = core.open_backend(backend, {});
    for (track(opening); pending.count(opening.id); collect()) {
      pollfd readable{core.events().fd(), POLLIN, 0};
      ::poll(&readable, 1, -1);
    }
    return core.endpoint(backend);
  }

  FarEnd far;
  Status refusal;
  std::set<uint64_t> pending;

 private:
  std::map<uint64_t, Registration> registrations_;

 public:
  Core core{1};
  uint64_t link = 0;

 private:
  Registration& add(GrantId id, size_t count, size_t nbytes, uint8_t access, bool written) {
    return registrations_.try_emplace(id, core, id, count, nbytes, access, written).first->second;
  }

  uint64_t connect(bool local, Link::Terms terms) {
    SocketPair control;
    Socket socket(std::move(control.far));
    const auto tcp = open("tcp");
    if (!local) {
      far.channel.emplace(std::make_unique<SocketStream>(far.poller, std::move(socket)));
      return core.link(terms, {control.near.get()}, {{far.lane.near.get()}}, {tcp.get()});
    }
    const auto ours = open("local"), ipc = open("ipc");
    auto ring = std::make_unique<Segment>(RingStream::segment_nbytes());
    const std::string info = ours->conn_info();
    const auto our_ring = Reader(std::string_view(info).substr(info.size() - kFromRingOn)).get<SegmentName>();
    CHECK(probe(*ours, Buffer().put(far.grant_table.name()).put(ring->name()).view()) !=
          Endpoint::Coverage::kNone);
    ipc->probe(Reader(ipc->conn_info()));
    ProcFiles files(getpid());
    far.channel.emplace(std::make_unique<RingStream>(far.poller, std::move(socket), std::move(ring),
                                                     Mapping::of_peer(files, our_ring, true)));
    return core.link(terms, {control.near.get()}, {{far.lane.near.get()}},
                     {ipc.get(), ours.get(), tcp.get()});
  }

  void collect() {
    for (const Event& event : core.events().take()) {
      if (event.kind == Event::Kind::kEnded) {
        CHECK(pending.erase(event.id));
        note(event.status);
      }
      if (event.kind == Event::Kind::kMessage) core.collected(event.payload.size());
      if (event.kind == Event::Kind::kQuery) core.answer(event.link, event.id, {}, event.payload);
    }
  }

  // Whatever it was told, the core says nothing malformed itself.
  void hear() {
    const Status status = attempt([&] {
      far.channel->read();
      far.channel->dispatch([&](Frame type, uint64_t, Reader& body) {
        CHECK(type <= Frame::kBye);
        if (type != Frame::kEnd && type != Frame::kBye) return;
        const Status said = get_status(body);
        if (said.text != Link::unlinked().text) note(said);
      });
    });
    CHECK(status.code != Code::kProtocol);
  }
};

}  // namespace kvflow::testing
