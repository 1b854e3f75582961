#include "core/aborts.h"

#include "core/link.h"

namespace kvflow {

void Aborts::add(uint64_t id, std::function<void()> over) {
  Abort& abort = aborts_.try_emplace(id, link_.runtime()).first->second;
  abort.told_at = link_.queued_nbytes();
  abort.over = std::move(over);
  abort.grace.set(abort.since + link_.terms().grace, [this, id] { review(id); });
}

bool Aborts::confirm(uint64_t id) {
  const auto entry = aborts_.extract(id);
  if (entry) end(entry.mapped());
  return !entry.empty();
}

void Aborts::clear() {
  while (!aborts_.empty()) confirm(aborts_.begin()->first);
}

bool Aborts::awaited() const {
  return std::any_of(aborts_.begin(), aborts_.end(), [](const auto& each) { return bool(each.second.over); });
}

void Aborts::review(uint64_t id) {
  const auto keep = link_.shared_from_this();
  // If this process was paused, the peer's answer may be waiting unread.
  link_.pump();
  const auto found = aborts_.find(id);
  if (found == aborts_.end()) return;
  Abort& abort = found->second;
  const Link::Terms& terms = link_.terms();
  const Seconds until = std::min(link_.heard_at() + terms.grace, abort.since + terms.liveness);
  if (now() < until) return abort.grace.set(until, [this, id] { review(id); });
  if (link_.delivered_nbytes() >= abort.told_at) return end(abort);
  // A peer that wakes would act on what came before the news. It sees a reset at once, whatever is queued.
  link_.sever({Code::kPeerLost, "the peer is silent, and could not be told that a push was aborted"});
}

void Aborts::end(Abort& abort) {
  abort.grace.clear();
  abort.chore.reset();
  if (abort.over) std::exchange(abort.over, nullptr)();
}

}  // namespace kvflow
