// A receiver that is paused on either side of a read of its link, while its sender gives a push up.
#include "rig.h"

namespace kvflow::testing {
namespace {

// Each runs once, in this thread's next read. That holds the core's lock, so the core stands still meanwhile.
thread_local std::function<void()> before_read, after_read;

class PausingStream : public SocketStream {
 public:
  using SocketStream::SocketStream;

  size_t read(char* into, size_t capacity) override {
    if (before_read) std::exchange(before_read, nullptr)();
    const size_t nbytes = SocketStream::read(into, capacity);
    if (after_read) std::exchange(after_read, nullptr)();
    return nbytes;
  }

  // A socket pair counts bytes until they are read, and TCP only until the peer's host has them.
  size_t undelivered() const override { return 0; }
};

class PausingEndpoint : public Endpoint {
 public:
  explicit PausingEndpoint(std::unique_ptr<Endpoint> tcp) : tcp_(std::move(tcp)) {}

  std::string conn_info() const override { return tcp_->conn_info(); }
  Coverage probe(Reader theirs) override { return tcp_->probe(theirs); }
  int lanes() const override { return tcp_->lanes(); }

  std::shared_ptr<Mover> connect(Link& link, LinkSockets& sockets) override {
    Poller& poller = link.runtime().reactor.poller();
    sockets.stream = std::make_unique<PausingStream>(poller, std::move(sockets.control));
    return tcp_->connect(link, sockets);
  }

 private:
  const std::unique_ptr<Endpoint> tcp_;
};

class PausingBackend : public Backend {
 public:
  explicit PausingBackend(const Context& context) : tcp_(BackendType::named("tcp").open(context)) {}

  std::unique_ptr<Endpoint> endpoint() override {
    return std::make_unique<PausingEndpoint>(tcp_->endpoint());
  }

 private:
  const std::shared_ptr<Backend> tcp_;
};

const BackendType kPausing{"pausing", "tcp", 0, BackendType::make<PausingBackend>};

void a_push_given_up_never_lands(std::function<void()>& pause) {
  constexpr size_t kNbytes = 4096;  // It travels in its frame, so handling that frame is what writes it.
  Node sender(kNbytes), receiver(kNbytes);
  sender.fill(1);
  link(sender, receiver, {"pausing"});
  std::vector<uint8_t> expected(kNbytes);
  expected[0] = sender.bytes[0];

  CHECK(sender.finish(sender.push(receiver, 1)).ok());
  // The sender has a thread of its own, so that none holds the locks of both cores.
  pause = [&] {
    std::thread([&] {
      const Event push = sender.push(receiver, kNbytes);
      sender.core.cancel(push.id);
      CHECK(!sender.finish(push).ok());
    }).join();
  };
  CHECK(receiver.core.link_is_open(receiver.link));
  CHECK(!pause);
  // This waits until the receiver has answered the push that was given up.
  CHECK(sender.finish(sender.push(receiver, 1)).ok());
  CHECK(receiver.finish(receiver.core.revoke(receiver.grant.grant)).ok());
  CHECK(receiver.bytes == expected);
}

}  // namespace

void test_pauses() {
  a_push_given_up_never_lands(before_read);
  a_push_given_up_never_lands(after_read);
}

}  // namespace kvflow::testing
