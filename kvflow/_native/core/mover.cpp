#include "core/mover.h"

namespace kvflow {

void Move::stop() {
  if (const auto mover = mover_) mover->stop(*this);
}

void Mover::start(Move& move) noexcept {
  move.mover_ = shared_from_this();
  move.transport = traits_.transport;
  ++runtime_.moves;
  if (move.dst.nbytes() == 0) return report_if_done(move);
  // A small move never waits for the window.
  if (move.dst.nbytes() <= kSmallNbytes) return post_next(move);
  enqueue(move);
  fill_soon();
}

void Mover::post_next(Move& move) {
  constexpr uint64_t kMinSliceNbytes = 256 << 10;
  const uint64_t total = move.dst.nbytes();
  const uint64_t share = (total / traits_.threads / kMinSliceNbytes + 1) * kMinSliceNbytes;
  const Slice slice{&move, move.posted_, std::min({share, traits_.slice_nbytes, total - move.posted_})};
  move.posted_ += slice.nbytes;
  dequeue(move);
  if (move.posted_ < total) enqueue(move);
  ++move.out_;
  ++out_;
  post(slice);
}

void Mover::fill_soon() {
  // Refilling at half lets one frame ask for several slices.
  if (rotation_.empty() || out_ > traits_.window / 2 || std::exchange(filling_, true)) return;
  runtime_.monitor.defer([this, keep = shared_from_this()] {
    while (!rotation_.empty() && out_ < traits_.window) post_next(next_move());
    filling_ = false;
  });
}

void Mover::landed(const Slice& slice, const Status& status) noexcept {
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

void Mover::fall_back(const Slice& slice, Mover& fallback) {
  slice.move->fallback_ = &fallback;
  slice.move->transport = fallback.traits_.transport;
  fallback.post(slice);
}

void Mover::stop(Move& move) noexcept {
  if (std::exchange(move.stopped_, true)) return;
  dequeue(move);
  ++move.out_;  // Keeps the move from ending, and being freed, inside the fence.
  fence(move);
  if (move.fallback_) move.fallback_->fence(move);
  --move.out_;
  report_if_done(move);
}

Move& Mover::next_move() {
  // Shortest first gives the lowest mean latency. One slice in four is round-robin, so that no move starves.
  return ++picks_ % 4 == 0 ? *rotation_.front() : *by_bytes_left_.begin()->second;
}

void Mover::enqueue(Move& move) {
  // New moves join at the back too, or a stream of them would take every slice.
  move.queued_ = {rotation_.insert(rotation_.end(), &move),
                  by_bytes_left_.emplace(move.dst.nbytes() - move.posted_, &move)};
}

void Mover::dequeue(Move& move) {
  if (!move.queued_) return;
  rotation_.erase(move.queued_->in_rotation);
  by_bytes_left_.erase(move.queued_->by_size);
  move.queued_.reset();
}

void Mover::report_if_done(Move& move) {
  if (move.out_ > 0 || move.queued_) return;
  const auto keep = std::move(move.mover_);
  move.view = nullptr;
  --runtime_.moves;
  // A source that let go explains a failed read better than the read's own error does.
  const Status held = confirm(move);
  move.moved(held.ok() ? Status(move.status_) : held);
}

}  // namespace kvflow
