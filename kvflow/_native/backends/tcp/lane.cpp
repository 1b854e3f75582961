#include "backends/tcp/lane.h"

#include "host/scratch.h"
#include "host/wide_copy.h"

namespace kvflow {
namespace {

constexpr int kVectors = 256;
constexpr size_t kMaxOutgoing = 65536;

// Each of these moves what the socket allows of up to `limit` bytes. `end` is null if the bytes are padding,
// or are to be discarded.

size_t receive_into(Socket& socket, const End* end, uint64_t offset, size_t limit) {
  if (!end) return socket.receive(scratch(), std::min(limit, kScratchNbytes));
  Cursor cursor = end->cursor(offset);
  iovec vectors[kVectors];
  const auto batch = Cursor(cursor).fill(vectors, kVectors, limit);
  if (!short_runs(batch, kVectors)) return socket.receive(vectors, batch.count);
  const size_t received = socket.receive(scratch(), std::min(limit, kScratchNbytes));
  const Run staged{scratch(), received};
  stream_runs(cursor, &staged, 1);
  return received;
}

size_t send_from(Socket& socket, Pipe* pipe, const End* end, uint64_t offset, size_t limit) {
  if (pipe && !pipe->drain(socket)) return 0;
  const size_t staged = std::min(limit, kScratchNbytes);
  if (!end) return socket.send(std::memset(scratch(), 0, staged), staged);
  Cursor cursor = end->cursor(offset);
  iovec vectors[kVectors];
  const auto batch = Cursor(cursor).fill(vectors, kVectors, limit);
  if (short_runs(batch, kVectors)) {
    cursor.gather(scratch(), staged);
    return socket.send(scratch(), staged);
  }
  const size_t lent = pipe ? pipe->fill(vectors, batch.count) : 0;
  return lent ? lent : socket.send(vectors, batch.count);
}

template <class Progress, class Step>
void move_bytes(const YieldPolicy& policy, Progress& progress, Step step) {
  while (progress.announced && progress.left > 0) {
    const size_t nbytes = step(progress.offset, std::min(progress.left, policy.step_nbytes()));
    if (nbytes == 0) return;
    policy.yield_if_due();
    progress.offset += nbytes;
    progress.left -= nbytes;
  }
}

}  // namespace

Lane::Lane(Runtime& runtime, Socket socket, std::shared_ptr<Pipes> pipes, Reports reports)
    : runtime_(runtime), socket_(std::move(socket)), pipes_(std::move(pipes)), reports_(std::move(reports)) {}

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
  pipes_->give_back(std::move(pipe_));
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
  Status status;
  writing_memory_ = true;
  {
    Monitor::Unlock unlock(runtime_.monitor);
    status = attempt([&] {
      uint8_t follows;
      if (!progress.announced && socket_.receive(&follows, 1)) {
        if (end) runtime_.workers.move_near(end->cursor(progress.offset).next(1).at);
        progress.announced = true;
        progress.withheld = !follows;
        if (!follows) progress.left = 0;
      }
      move_bytes(runtime_.workers.yield_policy(), progress,
                 [&](uint64_t offset, size_t left) { return receive_into(socket_, end, offset, left); });
    });
  }
  writing_memory_ = false;
  if (progress.left < left_before) silent_beats_ = 0;
  const bool whole = progress.left == 0;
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
  if (!pipe_) pipe_ = pipes_->borrow();
  bool sent = false;
  Status status;
  {
    Monitor::Unlock unlock(runtime_.monitor);
    status = attempt([&] {
      const uint8_t follows = readable;
      if (!progress.announced && socket_.send(&follows, 1)) {
        progress.announced = true;
        if (!follows) progress.left = 0;
      }
      move_bytes(runtime_.workers.yield_policy(), progress, [&](uint64_t offset, size_t left) {
        return send_from(socket_, pipe_.get(), readable ? &send->source() : nullptr, offset, left);
      });
      sent = (!pipe_ || pipe_->drain(socket_)) && progress.left == 0;
    });
  }
  if (pipe_ && pipe_->empty()) pipes_->give_back(std::move(pipe_));
  if (sent) outgoing_.pop_front();
  if (readable) send->end_read();
  if (!status.ok()) throw Failure(status);
}

}  // namespace kvflow
