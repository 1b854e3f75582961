#include "core/incoming_pushes.h"

#include "core/link.h"

namespace kvflow {
namespace {

Status withdrawn() { return {Code::kPeerLost, "the sender had given the push up"}; }

}  // namespace

IncomingPushes::IncomingPushes(Link& link) : link_(link), beat_(link.runtime().reactor) {}

// This leaves most of the grace for the network.
Seconds IncomingPushes::interval() const {
  return std::min(link_.terms().grace / 4, link_.terms().heartbeat);
}

void IncomingPushes::opened(uint64_t id) {
  open_.insert(id);
  // The process may have been paused since it read the request.
  if (!std::exchange(read_scheduled_, true)) read_by(emptied_at_ + interval());
  if (!std::exchange(beat_scheduled_, true)) beat_soon();
}

void IncomingPushes::read_by(Seconds when) {
  link_.runtime().monitor.on_entry(when, [this, weak = link_.weak_from_this()] {
    const auto keep = weak.lock();
    if (!keep) return;
    const Seconds time = now();
    link_.pump();
    if ((read_scheduled_ = !open_.empty())) read_by(time + interval());
  });
}

void IncomingPushes::beat_soon() {
  beat_.set(now() + interval(), [this] {
    if (!(beat_scheduled_ = !open_.empty())) return;
    link_.show_life();
    beat_soon();
  });
}

// The sender's kernel reads the source's own pages (vmsplice) until the last requested byte has arrived here,
// so the abort is confirmed only then.
void IncomingPushes::confirm_abort(uint64_t id, const Status& why) {
  link_.hold_until_discarded({nullptr, [this, keep = link_.shared_from_this(), id, why](void*) {
                                link_.answer(id, why);
                                answered(id);
                              }});
}

size_t IncomingPushes::read() {
  if (!withdrawn_.empty()) withdrawn_.clear();
  const Seconds began = now();
  size_t nbytes = link_.channel().read();
  // The process may have been paused just before the read, so what came is judged by a later time.
  const bool stale = (nbytes ? now() : began) - emptied_at_ > interval();
  if (stale) nbytes = catch_up(nbytes);
  if (stale || nbytes < Channel::kReadNbytes) emptied_at_ = began;
  return nbytes;
}

// The link has not been read for a while, so the peer may have given up waiting for us to stop a push.
// Everything that has come is read, and those pushes are stopped before any frame is handled.
size_t IncomingPushes::catch_up(size_t fresh) {
  Channel& channel = link_.channel();
  size_t total = fresh;
  while (fresh == Channel::kReadNbytes && total < Channel::kMaxFrameNbytes) total += fresh = channel.read();
  std::unordered_set<uint64_t> pushes = open_;
  bool leaving = false;
  channel.peek([&](Frame type, uint64_t id, Reader&) {
    if (type == Frame::kPush) pushes.insert(id);
    if (type == Frame::kEnd && pushes.count(id)) withdrawn_.insert(id);
    leaving |= type == Frame::kBye;
  });
  if (leaving || (!pushes.empty() && channel.stream().hung_up())) withdrawn_ = std::move(pushes);
  for (const uint64_t id : withdrawn_) {
    if (open_.count(id)) link_.peer_ended(id, withdrawn());
  }
  return total;
}

void IncomingPushes::check_not_withdrawn(uint64_t id) const {
  if (withdrawn_.count(id)) throw Failure(withdrawn());
}

void IncomingPushes::close() {
  open_.clear();
  beat_.clear();
}

}  // namespace kvflow
