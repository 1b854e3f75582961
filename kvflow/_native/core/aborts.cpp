#include "core/aborts.h"

#include "core/link.h"

namespace kvflow {
namespace {

constexpr uint64_t kTicksPerGrace = 20;

}  // namespace

Aborts::Aborts(Link& link) : link_(link), timer_(link.runtime().reactor) {}

void Aborts::add(uint64_t id, std::function<void()> over) {
  aborts_.emplace(id, Abort{link_.channel().queued_nbytes(), 0, tick_, tick_, std::move(over)});
  if (awaited_++ > 0) return;
  pending_.emplace(link_.runtime().monitor);
  tick_soon();
}

bool Aborts::confirm(uint64_t id) {
  const auto entry = aborts_.extract(id);
  if (entry) end(entry.mapped());
  return !entry.empty();
}

void Aborts::clear() {
  while (!aborts_.empty()) confirm(aborts_.begin()->first);
}

void Aborts::tick_soon() {
  timer_.set(now() + link_.terms().grace / kTicksPerGrace, [this] { tick(); });
}

void Aborts::tick() {
  const auto keep = link_.shared_from_this();
  link_.pump();
  ++tick_;
  const Link::Terms& terms = link_.terms();
  const double max_ticks = std::max(terms.liveness / terms.grace, 1.0) * kTicksPerGrace;
  const uint64_t delivered = link_.channel().delivered_nbytes();
  std::vector<uint64_t> expired;
  for (auto& [id, abort] : aborts_) {
    if (!abort.over) continue;
    // A peer whose host is still acknowledging the bytes ahead of the END frame does not count as silent.
    if (abort.delivered < std::min(delivered, abort.frame_end)) {
      abort.delivered = delivered;
      abort.moved_tick = tick_;
    }
    const bool silent = tick_ - std::max(heard_tick_, abort.moved_tick) >= kTicksPerGrace;
    if (!silent && tick_ - abort.first_tick <= max_ticks) continue;
    // A frozen peer could wake and act on the push before the END frame reaches it. A reset skips the queue.
    if (delivered < abort.frame_end) {
      return link_.sever({Code::kPeerLost, "the peer could not be told in time that a push was aborted"});
    }
    expired.push_back(id);
  }
  if (awaited()) tick_soon();
  // One push's end may abort others, so none is ended inside the loop above.
  for (const uint64_t id : expired) end(aborts_.at(id));
}

void Aborts::end(Abort& abort) {
  if (!abort.over) return;
  if (--awaited_ == 0) {
    timer_.clear();
    pending_.reset();
  }
  std::exchange(abort.over, nullptr)();
}

}  // namespace kvflow
