#include "backends/tcp/lane.h"

namespace kvflow {
namespace {

constexpr size_t kMaxOutgoing = 65536;

}  // namespace

Lane::Lane(Runtime& runtime, Socket socket, std::unique_ptr<Framing> framing, Reports reports)
    : runtime_(runtime),
      socket_(std::move(socket)),
      framing_(std::move(framing)),
      reports_(std::move(reports)) {}

void Lane::open() {
  runtime_.workers.poller().watch(socket_.fd(), EPOLLONESHOT, [self = shared_from_this()] { self->work(); });
}

void Lane::close() {
  closed_ = true;
  for (Incoming& incoming : incoming_) incoming.tokens.clear();
  if (working_ || !socket_) return;
  runtime_.workers.poller().forget(socket_.fd());
  // Pages that were lent to the kernel must not be sent once their owner has them back.
  if (socket_.unacknowledged() > 0) socket_.reset_on_close();
  socket_.close();
  framing_.reset();
  outgoing_.clear();
}

void Lane::expect(const Slice& slice) {
  if (incoming_.empty()) silent_beats_ = 0;
  incoming_.push_back({slice, {slice.offset, slice.nbytes}});
  arm();
}

void Lane::supply(std::shared_ptr<Source> send, uint64_t offset, uint64_t nbytes) {
  if (outgoing_.size() == kMaxOutgoing) {
    throw Failure(Code::kPeerLost, "the peer goes on asking, with 65,536 slices unread");
  }
  outgoing_.push_back({std::move(send), {offset, nbytes}});
  arm();
}

void Lane::fence(const Move& move) {
  for (const Slice& slice : std::exchange(withheld_, {}))
    slice.move == &move ? reports_.landed(slice) : withheld_.push_back(slice);
  for (Incoming& incoming : incoming_) {
    if (incoming.slice.move != &move) continue;
    if (writing_memory_ && &incoming == &incoming_.front()) {
      fenced_meanwhile_ = true;
    } else {
      reports_.landed(std::exchange(incoming.slice, {}));
    }
  }
}

void Lane::hold_until_discarded(const std::shared_ptr<void>& token) {
  const auto fenced = [](const Incoming& incoming) { return !incoming.slice.move; };
  const auto last = std::find_if(incoming_.rbegin(), incoming_.rend(), fenced);
  if (last != incoming_.rend()) last->tokens.push_back(token);
}

int Lane::beat() { return incoming_.empty() ? 0 : ++silent_beats_; }

void Lane::arm() {
  // An idle lane is not watched. If it closes, the link's channel says whether that was an orderly end.
  const uint32_t wanted =
      (incoming_.empty() ? 0 : uint32_t{EPOLLIN}) | (outgoing_.empty() ? 0 : uint32_t{EPOLLOUT});
  if (working_ || closed_ || std::exchange(armed_, wanted) == wanted) return;
  runtime_.workers.poller().change(socket_.fd(), wanted | EPOLLONESHOT);
}

void Lane::work() {
  armed_ = 0;
  if (std::exchange(working_, true)) return;
  const Status status = attempt([&] {
    if (!closed_ && !outgoing_.empty()) send_some();
    if (!closed_ && !incoming_.empty()) receive_some();
  });
  if (!status.ok() && !closed_) reports_.failed(status);
  working_ = false;
  closed_ || !status.ok() ? close() : arm();
}

void Lane::receive_some() {
  Incoming& incoming = incoming_.front();
  Progress& progress = incoming.progress;
  const End* const end = incoming.slice.move ? &incoming.slice.move->dst : nullptr;
  const uint64_t left_before = progress.left;
  bool whole = false;
  Status status;
  writing_memory_ = true;
  {
    Monitor::Unlock unlock(runtime_.monitor);
    status = attempt([&] { whole = framing_->receive(socket_, progress, end); });
  }
  writing_memory_ = false;
  if (progress.left < left_before) silent_beats_ = 0;
  const bool fenced = std::exchange(fenced_meanwhile_, false), withheld = progress.withheld && !fenced;
  const Slice slice = fenced || whole ? std::exchange(incoming.slice, {}) : Slice{};
  if (whole) incoming_.pop_front();
  if (slice.move) withheld ? withheld_.push_back(slice) : reports_.landed(slice);
  if (!status.ok()) throw Failure(status);
}

void Lane::send_some() {
  const std::shared_ptr<Source> send = outgoing_.front().send;
  Progress& progress = outgoing_.front().progress;
  const bool readable = send && send->begin_read();
  framing_->before_sending();
  bool sent = false;
  Status status;
  {
    Monitor::Unlock unlock(runtime_.monitor);
    status = attempt([&] { sent = framing_->send(socket_, progress, readable ? &send->source() : nullptr); });
  }
  framing_->after_sending();
  if (sent) outgoing_.pop_front();
  if (readable) send->end_read();
  if (!status.ok()) throw Failure(status);
}

}  // namespace kvflow
