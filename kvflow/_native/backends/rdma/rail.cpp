#include "backends/rdma/rail.h"

#include "backends/rdma/backoff.h"

namespace kvflow {
namespace {

// A wrong path takes a second or more to fail, so the others are dialed together, after the likeliest has had
// this long to itself.
constexpr Seconds kHeadStart = 0.5;
constexpr size_t kDialsAtOnce = 8;
// A search among many addresses may go on for longer, but reads that have another way stop waiting for it.
constexpr Seconds kMaxWait = 5;
constexpr int kBreaksBeforeBackoff = 2;

// The size of `paths` if it is not among them.
size_t place_of(const Path& path, const Paths& paths) {
  return std::find(paths.begin(), paths.end(), path) - paths.begin();
}

bool contains(const Paths& paths, const Path& path) { return place_of(path, paths) < paths.size(); }

}  // namespace

Rail::Rail(Fabric& fabric, RdmaPeer& peer, size_t nic, std::function<void()> changed)
    : nic(nic),
      fabric_(fabric),
      peer_(peer),
      changed_(std::move(changed)),
      head_start_(fabric.runtime.reactor),
      overdue_(fabric.runtime.reactor) {}

void Rail::update() {
  const auto before =
      std::exchange(paths_, likely_paths(nic, fabric_.ports().addresses().ports[nic], peer_.addresses));
  if (paths_ == before) return;
  failed_searches_ = 0;
  if (!up() || !contains(*paths_, *path_)) {
    backoff_ = 0;
    return search();
  }
  // A new path may be likelier than the one in use, as when the peer's port of the same number comes up.
  const auto in_use = paths_->begin() + place_of(*path_, *paths_);
  const auto better =
      std::find_if(paths_->begin(), in_use, [&](const Path& path) { return !contains(*before, path); });
  if (better == in_use) return;
  close_if([&](const RdmaConnection& other) { return !(path_ == other.path); });
  order_ = {*better, *path_};
  dial(*better);
}

void Rail::retry() {
  if (!searching()) up() ? fill() : search();
}

void Rail::close() {
  disconnect();
  expected_ = false;
}

void Rail::disconnect() {
  close_if([](auto&) { return true; });
  path_.reset();
  head_start_.clear();
  overdue_.clear();
  retry_at_ = kNever;
}

size_t Rail::load() const {
  size_t reads = 0;
  for (const auto& connection : connections_)
    reads += connection->up() ? connection->send_queue()->load() : 0;
  return reads;
}

const std::shared_ptr<SendQueue>& Rail::next_queue() {
  const RdmaConnection* best = nullptr;
  ++turn_;
  for (size_t i = 0; i < connections_.size(); ++i) {
    const RdmaConnection& next = *connections_[(turn_ + i) % connections_.size()];
    if (next.up() && (!best || next.send_queue()->load() < best->send_queue()->load())) best = &next;
  }
  return best->send_queue();
}

void Rail::search() {
  disconnect();
  order_ = fabric_.history.in_order(*paths_, now());
  if (order_.empty()) {
    fault_ = why_no_paths();
    return give_up();
  }
  // A dial that reaches nobody may block a thread for a second, so full searches for peers that are out of
  // reach would leave no thread for the others.
  if (failed_searches_ > 0 && order_.size() > 1)
    order_ = {order_[0], order_[1 + (failed_searches_ - 1) % (order_.size() - 1)]};
  dial(order_[0]);
  tried_ = 1;
  overdue_.set(now() + kMaxWait, [this] {
    if (fault_.empty()) fault_ = "the search for one goes on";
    expected_ = false;
    changed_();
  });
}

// The wait for a thread says nothing about the path, and more dials would only lengthen it.
void Rail::opened() {
  if (!up() && tried_ == 1) head_start_.set(now() + kHeadStart, [this] { widen_search(); });
}

void Rail::widen_search() {
  while (tried_ < order_.size() && connections_.size() < kDialsAtOnce) dial(order_[tried_++]);
}

void Rail::connected(RdmaConnection& connection) {
  if (!(path_ == connection.path)) adopt(connection.path);
  if (breaks_ == 0) backoff_ = 0;
  expected_ = true;
  changed_();
}

void Rail::adopt(const Path& path) {
  const size_t place = place_of(path, order_);
  fabric_.counters.detours += place > 0;
  for (size_t i = 0; i < place; ++i) fabric_.history.failed(order_[i], now());
  fabric_.history.worked(path);
  path_ = path;
  failed_searches_ = 0;
  head_start_.clear();
  overdue_.clear();
  // The dials of likelier paths go on. If one of them was only slow, it takes over.
  close_if([&](const RdmaConnection& other) { return place_of(other.path, order_) > place; });
  fill();
}

void Rail::fill() {
  retry_at_ = kNever;
  size_t count = std::count_if(connections_.begin(), connections_.end(),
                               [&](auto& other) { return path_ == other->path; });
  for (; count < fabric_.nics()[nic]->options.queue_pairs; ++count) dial(*path_);
}

void Rail::dial_failed(RdmaConnection& connection, const std::string& why) {
  drop(connection);
  if (up()) return path_ == connection.path ? back_off() : void();
  // The others are guesses, so their failures say less.
  if (connection.path == order_[0]) fault_ = why;
  widen_search();
  if (!connections_.empty()) return;
  ++failed_searches_;
  give_up();
}

void Rail::broke(RdmaConnection& connection, const std::string& why, bool path_failed) {
  drop(connection);
  const bool others_up =
      std::any_of(connections_.begin(), connections_.end(), [](auto& other) { return other->up(); });
  if (!path_failed) return others_up ? fill() : search();
  // The other queue pairs go too, or a read would wait out the retry timeout on each in turn.
  if (++breaks_ < kBreaksBeforeBackoff) {
    peer_.link.notice("an RDMA connection broke (" + why + "), and is being made again");
    return search();
  }
  // The probe is one small packet, so a path that loses only large ones would pass it for ever.
  fabric_.history.failed(connection.path, now());
  fault_ = why + ", again; compare the MTUs on the path";
  give_up();
}

void Rail::dial(const Path& path) {
  RdmaConnection::Owner& owner = *this;
  connections_.emplace_back(std::make_shared<RdmaConnection>(fabric_, peer_, owner, nic, path))->dial();
}

template <class Condition>
void Rail::close_if(Condition unwanted) {
  for (auto& connection : std::exchange(connections_, {})) {
    unwanted(*connection) ? connection->close() : connections_.push_back(std::move(connection));
  }
}

void Rail::drop(RdmaConnection& connection) {
  close_if([&](const RdmaConnection& other) { return &other == &connection; });
}

void Rail::back_off() {
  backoff_ = next_backoff(backoff_);
  retry_at_ = now() + backoff_;
}

void Rail::give_up() {
  close();
  // With no path to try, it waits for an address to change.
  if (has_paths()) back_off();
  changed_();
}

std::string Rail::why_no_paths() const {
  if (fabric_.ports().addresses().ports[nic].empty()) return fabric_.ports().fault(nic);
  if (!peer_.addresses.has_address()) return "the peer's ports are down, or have no address";
  return "the two hosts' ports differ in their kind of address, or share no partition";
}

}  // namespace kvflow
