#include "backends/tcp/tcp.h"

#include "backends/tcp/plain_framing.h"
#include "backends/tcp/sealed_framing.h"

namespace kvflow {
namespace {

constexpr uint64_t kSliceNbytes = 4 << 20;
constexpr int kSlicesPerLane = 4;

}  // namespace

TcpMover::TcpMover(Link& link, std::vector<Socket> sockets)
    : Mover(link.runtime(),
            {"tcp", "tcp", Mode::kTwoSided, kSliceNbytes, kSlicesPerLane * static_cast<int>(sockets.size()),
             link.runtime().workers.count()}),
      link_(link),
      pipes_(runtime_.shared<Pipes>()) {
  const Lane::Reports reports{[](const Slice& slice) { landed(slice); },
                              [this](const Status& why) {
                                link_.pump();  // The peer may have said why it left.
                                link_.close(why);
                              }};
  try {
    for (Socket& socket : sockets) {
      socket.expect_bursts(kSliceNbytes);
      auto framing = framing_for(socket);
      lanes_.push_back(std::make_shared<Lane>(runtime_, std::move(socket), std::move(framing), reports));
      lanes_.back()->open();
    }
  } catch (...) {
    disconnect();
    throw;
  }
}

std::unique_ptr<Framing> TcpMover::framing_for(const Socket& socket) const {
  if (socket.tls()) return std::make_unique<SealedFraming>(runtime_.workers, socket.tls());
  return std::make_unique<PlainFraming>(runtime_.workers, pipes_);
}

void TcpMover::post(const Slice& slice) {
  const auto emptiest = std::min_element(lanes_.begin(), lanes_.end(),
                                         [](auto& a, auto& b) { return a->expected() < b->expected(); });
  (*emptiest)->expect(slice);
  link_.send(Frame::kWant, slice.move->exchange, [&](Buffer& out) {
    out.put(slice.move->src.skip + slice.offset)
        .put(slice.nbytes)
        .put(static_cast<uint32_t>(emptiest - lanes_.begin()));
  });
}

void TcpMover::supply(std::shared_ptr<Source> send, uint64_t offset, uint64_t nbytes, uint32_t lane) {
  if (lane >= lanes_.size() || nbytes > kSliceNbytes) throw malformed("a request for an impossible slice");
  lanes_[lane]->supply(std::move(send), offset, nbytes);
}

void TcpMover::fence(Move& move) {
  for (const auto& lane : lanes_) lane->fence(move);
}

void TcpMover::hold_until_discarded(const std::shared_ptr<void>& token) {
  for (const auto& lane : lanes_) lane->hold_until_discarded(token);
}

int TcpMover::beat() {
  pipes_->trim();
  int longest = 0;
  for (const auto& lane : lanes_) longest = std::max(longest, lane->beat());
  return longest;
}

void TcpMover::disconnect() {
  for (const auto& lane : lanes_) lane->close();
}

}  // namespace kvflow
