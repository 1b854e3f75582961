// Two cores in one process, and what the native tests do with them.
#pragma once

#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>

#include "core/tls.h"
#include "engine/core.h"

#define CHECK(condition) ((condition) ? void() : kvflow::testing::fail(__FILE__, __LINE__, #condition))

namespace kvflow::testing {

[[noreturn]] inline void fail(const char* file, int line, const char* condition) {
  std::fprintf(stderr, "%s:%d: failed: %s\n", file, line, condition);
  std::abort();
}

#ifdef STATIC  // The emulated Arm build can load no library.
constexpr bool kHasOpenSsl = false;
#else
constexpr bool kHasOpenSsl = true;
#endif

constexpr Seconds kTimeout = 60;
constexpr Link::Terms kDialer{true, false, kTimeout, 1}, kListener{false, false, kTimeout, 1};

struct SocketPair {
  SocketPair() {
    int ends[2];
    CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0);
    near = Fd(ends[0], "pairing");
    far = Fd(ends[1], "pairing");
  }
  Fd near, far;
};

struct TlsPair {
  static TlsPair connected(uint64_t records_per_key = Tls::kRecordsPerKey) {
    TlsPair pair{std::make_shared<Tls>("a key", true, records_per_key),
                 std::make_shared<Tls>("a key", false)};
    Buffer flight;
    for (const auto& end : {pair.near, pair.far, pair.near, pair.far}) {
      const Buffer heard = std::exchange(flight, {});
      end->shake_hands(heard.view(), flight);
    }
    return pair;
  }
  std::shared_ptr<Tls> near, far;
};

inline Plan bytes_at(uint64_t offset, uint64_t nbytes) {
  Plan plan;
  plan.add(Span{offset, nbytes});
  return plan;
}

inline Plan first(uint64_t nbytes) { return bytes_at(0, nbytes); }

struct Node {
  explicit Node(size_t nbytes) : bytes(nbytes) { register_bytes(); }

  void register_bytes() {
    const Tensor tensor{reinterpret_cast<uint64_t>(bytes.data()), 0, static_cast<int64_t>(bytes.size()), {}};
    grant = core.grant(0, {tensor}, kRead | kWrite);
  }

  void fill(uint8_t seed) {
    for (size_t i = 0; i < bytes.size(); ++i) bytes[i] = static_cast<uint8_t>(seed + i + i / 251) | 1;
  }

  Event pull(const Node& from, uint64_t nbytes, Seconds timeout = kTimeout) {
    return core.pull(link, {from.grant, first(nbytes)}, {grant.grant, first(nbytes)}, "", timeout);
  }

  Event push(const Node& to, uint64_t nbytes) {
    return core.push(link, {grant.grant, first(nbytes)}, {to.grant, first(nbytes)}, "", kTimeout);
  }

  Status finish(const Event& submitted) {
    if (submitted.kind == Event::Kind::kEnded) return submitted.status;
    while (!ended.count(submitted.id)) {
      pollfd readable{core.events().fd(), POLLIN, 0};
      CHECK(::poll(&readable, 1, kTimeout * 1000) == 1);
      for (Event& event : core.events().take()) {
        if (event.kind == Event::Kind::kEnded) CHECK(ended.emplace(event.id, event.status).second);
        if (event.kind == Event::Kind::kWarned) warnings.push_back(event.status);
      }
    }
    return ended[submitted.id];
  }

  std::vector<uint8_t> bytes;
  Core core{2};
  MemoryDescriptor grant;
  uint64_t link = 0;
  std::map<uint64_t, Status> ended;
  std::vector<Status> warnings;  // Those that `finish` has come across.
};

// Links two nodes over these back ends, best first, as the handshake would. Both have opened them.
inline void link_opened(Node& dialer, Node& listener, const std::vector<std::string>& backends,
                        bool encrypted = false) {
  std::vector<std::unique_ptr<Endpoint>> owned;
  std::vector<Endpoint*> near, far;
  int lane_count = 0;
  for (const std::string& name : backends) {
    Endpoint& one = *owned.emplace_back(dialer.core.endpoint(name));
    Endpoint& other = *owned.emplace_back(listener.core.endpoint(name));
    CHECK(one.probe(Reader(other.conn_info())) != Endpoint::Coverage::kNone);
    CHECK(other.probe(Reader(one.conn_info())) != Endpoint::Coverage::kNone);
    near.push_back(&one);
    far.push_back(&other);
    lane_count = std::max(lane_count, one.lanes());
  }
  const std::vector<SocketPair> sockets(1 + lane_count);
  std::vector<Core::Connection> ours, theirs;
  for (const SocketPair& pair : sockets) {
    const TlsPair tls = encrypted ? TlsPair::connected() : TlsPair{};
    ours.push_back({pair.near.get(), tls.near});
    theirs.push_back({pair.far.get(), tls.far});
  }
  dialer.link = dialer.core.link(kDialer, ours[0], {ours.begin() + 1, ours.end()}, near);
  listener.link = listener.core.link(kListener, theirs[0], {theirs.begin() + 1, theirs.end()}, far);
}

inline void link(Node& dialer, Node& listener, const std::vector<std::string>& backends,
                 bool encrypted = false) {
  for (const std::string& name : backends) {
    for (Node* node : {&dialer, &listener}) CHECK(node->finish(node->core.open_backend(name, {})).ok());
  }
  link_opened(dialer, listener, backends, encrypted);
}

void test_awkward_backend();
void test_rotation();
void test_races();
void test_tls();
void test_credit();
void test_cursor();
void test_disk();
void test_numa();
void test_pauses();
void test_chain();
void test_rails();
void test_fabrics();
void test_send_queue();
void test_second_runtime();

}  // namespace kvflow::testing
