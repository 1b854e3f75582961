#include "core/mover.h"

namespace kvflow {

void Move::stop() {
  if (const auto mover = mover_) mover->stop(*this);
}

void Mover::start(Move& move) {
  move.mover_ = shared_from_this();
  move.carrier = abilities_.name;
  ++runtime_.moves;
  if (move.dst.nbytes() == 0) return report_if_done(move);
  // A small move never waits for the window.
  if (move.dst.nbytes() <= kSmallNbytes) return post_next(move);
  join_turns(move);
  fill_soon();
}

void Mover::post_next(Move& move) {
  constexpr uint64_t kMinSliceNbytes = 256 << 10;
  const uint64_t total = move.dst.nbytes();
  const int hands = abilities_.on_workers ? runtime_.workers.count() : 1;
  const uint64_t share = (total / std::max(hands, 1) / kMinSliceNbytes + 1) * kMinSliceNbytes;
  const Slice slice{&move, move.posted_, std::min({share, abilities_.slice_nbytes, total - move.posted_})};
  move.posted_ += slice.nbytes;
  leave_turns(move);
  if (move.posted_ < total) join_turns(move);
  ++move.out_;
  ++out_;
  if (abilities_.polled && !std::exchange(polling_, true)) {
    runtime_.reactor.poll([self = shared_from_this()] {
      self->poll();
      return self->polling_ = self->out_ > 0;
    });
  }
  post(slice);
}

void Mover::fill_soon() {
  // Refilling at half lets one frame ask for several slices.
  if (turns_.empty() || out_ > abilities_.window / 2 || std::exchange(filling_, true)) return;
  runtime_.monitor.defer([this, keep = shared_from_this()] {
    while (!turns_.empty() && out_ < abilities_.window) post_next(whose_turn());
    filling_ = false;
  });
}

void Mover::landed(const Slice& slice, const Status& status) {
  Move& move = *slice.move;
  const auto mover = move.mover_;
  if (!status.ok() && !move.stopped_) {
    move.status_ = status;
    mover->stop(move);
  }
  --move.out_;
  --mover->out_;
  mover->fill_soon();
  mover->report_if_done(move);
}

void Mover::stop(Move& move) {
  if (std::exchange(move.stopped_, true)) return;
  leave_turns(move);
  ++move.out_;  // Keeps the move from ending, and being freed, inside the fence.
  fence(move);
  --move.out_;
  report_if_done(move);
}

Move& Mover::whose_turn() {
  // Moves that share equally all end together, and late. One slice in four goes round, so that none starves.
  return ++picks_ % 4 == 0 ? *turns_.front() : *by_bytes_left_.begin()->second;
}

void Mover::join_turns(Move& move) {
  // New moves join at the back too, or a stream of them would take every turn.
  move.turn_ = {turns_.insert(turns_.end(), &move),
                by_bytes_left_.emplace(move.dst.nbytes() - move.posted_, &move)};
}

void Mover::leave_turns(Move& move) {
  if (!move.turn_) return;
  turns_.erase(move.turn_->in_rotation);
  by_bytes_left_.erase(move.turn_->by_size);
  move.turn_.reset();
}

void Mover::report_if_done(Move& move) {
  if (move.out_ > 0 || move.turn_) return;
  const auto keep = std::move(move.mover_);
  move.view = nullptr;
  --runtime_.moves;
  // A source that let go explains a failed read better than the read's own error does.
  const Status held = confirm(move);
  move.moved(held.ok() ? Status(move.status_) : held);
}

}  // namespace kvflow
