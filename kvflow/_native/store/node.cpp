#include "store/node.h"

#include "store/lookup.h"
#include "store/read.h"
#include "store/remove.h"
#include "store/reserve.h"
#include "store/upkeep.h"
#include "store/write.h"

namespace kvflow::store {
namespace {

// A disk that keeps being slow is logged once.
constexpr Seconds kQuietBetweenWarnings = 600;

// Ends once all that has been stored is on the disk.
class Flush final : public Visit {
 public:
  using Visit::Visit;

 private:
  bool step(bool) override {
    auto& tier = node_->storage->tier;
    if (tier && !sync_ && !tier->has_unwritten()) sync_ = tier->disk().sync(true);
    if (tier && !(sync_ && node_->synced >= sync_)) return false;
    reply({});
    return true;
  }

  uint64_t sync_ = 0;
};

}  // namespace

Node::Node(Runtime& runtime, Grants& grants, std::shared_ptr<Storage> storage, uint64_t memory)
    : runtime(runtime),
      grants(grants),
      storage(std::move(storage)),
      memory(memory),
      more_writes_(runtime.reactor) {}

void Node::start() {
  if (storage->tier)
    runtime.reactor.poller().watch(storage->tier->disk().fd(), EPOLLIN, [this] { take_news(); });
}

void Node::stop() {
  stopped_ = true;
  more_writes_.clear();
  for (const auto& visit : decltype(visits_)(visits_))
    visit->conclude({Code::kPeerLost, "the node has left"});
  if (!storage->tier) return;
  runtime.reactor.poller().forget(storage->tier->disk().fd());
  storage->tier->disk().stop();
}

std::shared_ptr<Visit> Node::visit_for(Verb verb, Link& link, Reader& body) {
  switch (verb) {
    case Verb::kLookUp:
      return std::make_shared<LookUp>(link, *this, body);
    case Verb::kRead:
      return std::make_shared<Read>(link, *this, body);
    case Verb::kWrite:
      return std::make_shared<Write>(link, *this, body);
    case Verb::kRemove:
      return std::make_shared<Remove>(link, *this, body);
    case Verb::kReserve:
      return std::make_shared<Reserve>(link, *this, body);
    default:
      return std::make_shared<Flush>(link, *this);
  }
}

void Node::called(Link& link, uint64_t id, Reader& body) {
  const auto verb = body.get<Verb>();
  if (verb == Verb::kSettle) return link.answer(id, {}, Reserve::settle(link, body));
  if (verb > Verb::kCommit && verb != Verb::kReserve) return link.answer(id, {}, answer(verb, body));
  if (verb == Verb::kCommit) return Write::commit(link, id, body);
  const auto visit = visit_for(verb, link, body);
  link.adopt(visit, id);
  visits_.insert(visit);
  if (!visit->try_to_answer()) waiting_.insert(visit);
  changed();
}

std::string Node::answer(Verb verb, Reader& body) {
  changed();
  if (verb == Verb::kSpoil) return Reserve::spoil(*this, body);
  if (verb != Verb::kSetState) return upkeep(*this, verb, body);
  storage->set_behind(body.get<uint8_t>());
  state = {body.get<uint8_t>(), body.get<uint8_t>(), now() + body.get<Seconds>(), body.get_array<uint64_t>()};
  if (state.paused) stop_exports();
  return {};
}

void Node::ended(Visit& visit) {
  const auto shared = std::static_pointer_cast<Visit>(visit.shared_from_this());
  visits_.erase(shared);
  waiting_.erase(shared);
  changed();
}

void Node::changed() {
  if (std::exchange(advancing_, true)) return;
  runtime.monitor.defer([self = shared_from_this()] { self->advance(); });
}

void Node::advance() {
  advancing_ = false;
  if (stopped_) return;
  if (storage->tier && storage->tier->advance()) more_writes_.set(now() + 1e-3, [this] { changed(); });
  for (const auto& visit : decltype(waiting_)(waiting_)) {
    if (visit->try_to_answer()) waiting_.erase(visit);
  }
}

void Node::take_news() {
  const Disk::News news = storage->tier->take_news();
  synced = news.synced;
  certain = news.certain;
  for (const std::string& text : news.warnings) warn(text);
  changed();
}

void Node::stop_exports() {
  for (const auto& visit : decltype(visits_)(visits_)) {
    if (visit->exports()) visit->conclude({Code::kExpired, "a value was removed"});
  }
}

void Node::disk_was_slow() {
  ++disk_timeouts_;
  if (!stopped_) storage->tier->abandon_loads();
  if (now() - std::exchange(last_disk_timeout_, now()) > kQuietBetweenWarnings)
    warn("the store's disk is too slow for its readers' timeouts, so they get misses");
}

void Node::warn(const std::string& text) {
  runtime.events.post(Event::Kind::kWarned, 0, 0, {}, {Code::kDevice, text});
}

std::map<std::string, uint64_t> Node::stats() const {
  auto stats = storage->index.stats();
  stats.insert({{"has_hits", looked_up.hits},
                {"has_misses", looked_up.misses},
                {"read_hits", read.hits},
                {"read_misses", read.misses}});
  if (storage->tier) {
    stats.merge(storage->tier->stats());
    stats["disk_timeouts"] = disk_timeouts_;
  }
  return stats;
}

}  // namespace kvflow::store
