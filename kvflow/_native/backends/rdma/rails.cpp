#include "backends/rdma/rails.h"

namespace kvflow {

Rails::Rails(Fabric& fabric, RdmaPeer peer, AddressBook told, std::function<void()> changed)
    : fabric_(fabric), peer_(std::move(peer)), told_(std::move(told)), changed_(std::move(changed)) {
  for (size_t nic = 0; nic < fabric.nics().size(); ++nic) {
    rails_.emplace_back(fabric, peer_, nic, [this] {
      if (!visiting_) changed_();
    });
  }
}

void Rails::open() {
  open_ = true;
  fabric_.ports().on_change[this] = [this] { own_addresses_changed(); };
  own_addresses_changed();
}

void Rails::close() {
  open_ = refreshing_ = false;
  fabric_.ports().on_change.erase(this);
  for (Rail& rail : rails_) rail.close();
}

void Rails::retry(bool all) {
  // Reads wait for the searches to end, which they never would if each new call began another.
  if (!open_ || !(all ? !any(&Rail::searching) : any(&Rail::retry_due))) return;
  retrying_all_ |= all;
  if (std::exchange(refreshing_, true)) return;
  // Both ends look at their ports first. The event that tells of a change may be late, or lost.
  fabric_.ports().refresh([this, keep = shared_from_this()] {
    if (!open_) return;
    tell_addresses([this, keep] {
      refreshing_ = false;
      for_each_rail([all = std::exchange(retrying_all_, false)](Rail& rail) {
        if (all || rail.retry_due()) rail.retry();
      });
    });
  });
}

void Rails::ports_called(uint64_t id, AddressBook theirs) {
  peer_.addresses = std::move(theirs);
  for_each_rail([](Rail& rail) { rail.update(); });
  // If our own have changed, the peer hears of that before it has this answer.
  fabric_.ports().refresh([this, keep = shared_from_this(), id] {
    if (open_) peer_.link.answer(id, {});
  });
}

Rail* Rails::best(int dst_node, int src_node) {
  const auto cost = [&](const Rail& rail) {
    const Path& path = rail.path();
    return std::pair(numa_distance(path.own.numa_node, dst_node, path.theirs.numa_node, src_node),
                     rail.load());
  };
  Rail* best = nullptr;
  for (Rail& rail : rails_) {
    if (rail.up() && (!best || cost(rail) < cost(*best))) best = &rail;
  }
  return best;
}

const std::string& Rails::fault() const {
  // A port that was never cabled is seldom what the user has to hear of.
  const auto tried = std::find_if(rails_.begin(), rails_.end(), std::mem_fn(&Rail::has_paths));
  return (tried == rails_.end() ? rails_.front() : *tried).fault();
}

bool Rails::any(bool (Rail::*state)() const) const {
  return std::any_of(rails_.begin(), rails_.end(), std::mem_fn(state));
}

void Rails::own_addresses_changed() {
  if (told_.ports != fabric_.ports().addresses().ports) tell_addresses([] {});
  for_each_rail([](Rail& rail) { rail.update(); });
}

void Rails::tell_addresses(std::function<void()> answered) {
  Buffer request;
  (told_ = fabric_.ports().addresses()).encode(request);
  peer_.link.ask(kPortsCall, request.view(), [answered = std::move(answered)](auto&, auto&) { answered(); });
}

// The owner hears once, afterwards. Halfway through, it might see no rail at work and fail its reads.
template <class Visit>
void Rails::for_each_rail(Visit visit) {
  visiting_ = true;
  for (Rail& rail : rails_) visit(rail);
  visiting_ = false;
  changed_();
}

}  // namespace kvflow
