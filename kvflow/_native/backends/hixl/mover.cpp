#include "backends/hixl/mover.h"

namespace kvflow::hixl {
namespace {

// One slice is packed while one is read and one is scattered, and the fourth hides the round trips.
constexpr int kWindow = 4;
constexpr Seconds kMaxBackoff = 60;
constexpr int kTicksPerLiveness = 4;
constexpr BackendCall kOpenCall{"hixl", 1};

}  // namespace

HixlMover::HixlMover(Fabric& fabric, Link& link, std::string host)
    : StagedMover(link.runtime(), {"hixl", "hixl", Mode::kOneSided, Buffers::kNbytes, kWindow},
                  fabric.devices.pools(), &link),
      fabric_(fabric),
      host_(std::move(host)),
      fallback_(link.router().staging()),
      watchdog_(link.runtime().reactor) {}

bool HixlMover::usable() const {
  const auto works = [](auto& each) { return each.second.takes_slices(); };
  return paths_.empty() || std::any_of(paths_.begin(), paths_.end(), works);
}

bool HixlMover::attach(Move& move) {
  const auto known = paths_.find(ends_of(move));
  return known == paths_.end() || known->second.takes_slices();
}

void HixlMover::called(uint64_t id, uint8_t verb, Reader& body) {
  if (verb != kOpenCall.verb) return StagedMover::called(id, verb, body);
  const auto device = body.get<Device>();
  if (!is_npu(device)) throw malformed("a request to open HIXL on what is not an NPU");
  fabric_.devices[device];  // Throws unless the engine has memory there.
  fabric_.open(device, host_,
               [link = link_->shared_from_this(), id](Instance* instance, const Status& status) {
                 Buffer reply;
                 if (instance) reply.put_text(instance->name()).put(instance->buffers.scratch());
                 link->answer(id, status, reply.view());
               });
}

void HixlMover::close() {
  closed_ = true;
  watchdog_.clear();
  for (auto& [ends, path] : paths_) {
    if (path.connection) path.connection->close();
  }
  paths_.clear();
}

void HixlMover::begin(const JobPointer& job) {
  const auto [entry, is_new] = paths_.try_emplace(ends_of(*job->slice.move), runtime_.reactor);
  auto& [ends, path] = *entry;
  if (!path.takes_slices()) return fall_back(drop(*job), *fallback_);
  watch();
  if (path.state == State::kUp) return StagedMover::begin(job);
  path.waiting.push_back(job);
  if (is_new) dial(ends);
}

Mover& HixlMover::wire(const Job& job, Leg& leg) {
  const Path& path = paths_.at(ends_of(*job.slice.move));
  if (path.state != State::kUp) throw Failure(Code::kDevice, "the connection has ended");
  leg.src.plan.check(*leg.src.descriptor.memory);
  // Keeping its admission too stops one link's stray READs from taking every buffer.
  leg.view = std::make_shared<std::pair<Pool::Lent, std::shared_ptr<void>>>(job.buffer, job.admission);
  return *path.connection;
}

void HixlMover::wire_failed(const JobPointer& job, const Status& why) {
  // A connection reports its own failures. A slice that got no buffer is how we learn that the pool is spent.
  const Ends ends = ends_of(*job->slice.move);
  if (!job->buffer && paths_.at(ends).state == State::kUp) path_changed(ends, why);
  if (!job->over()) fall_back(drop(*job), *fallback_);
}

void HixlMover::dial(Ends ends) {
  fabric_.open(ends.second, host_, [this, keep = self(), ends](Instance* instance, const Status& opened) {
    if (closed_) return;
    const Status status = instance ? instance->buffers.pools.incoming.usable() : opened;
    if (!status.ok()) return path_changed(ends, status);
    link_->ask(kOpenCall, Buffer().put(ends.first).view(),
               [this, keep, ends, instance](const Status& theirs, Reader& reply) {
                 theirs.ok() ? connect(ends, *instance, reply)
                             : path_changed(ends, {theirs.code, "at the source, " + theirs.text});
               });
  });
}

void HixlMover::connect(Ends ends, Instance& instance, Reader& reply) {
  const std::string peer(reply.get_text());
  const auto their_scratch = reply.get<uint64_t>();
  Path& path = paths_.at(ends);
  path.connection = std::make_shared<Connection>(fabric_, instance, peer, link_->terms().liveness);
  path.connection->connect(their_scratch, [this, ends](const Status& status) { path_changed(ends, status); });
}

void HixlMover::path_changed(Ends ends, const Status& status) {
  const auto keep = self();
  // A peer that has left is no fault of HIXL's, and its link may not have been read yet.
  if (!status.ok() && link_->hung_up()) link_->pump();
  if (closed_) return;
  if (status.ok()) return set_state(ends, State::kUp, {});
  Path& path = paths_.at(ends);
  if (const auto connection = std::move(path.connection)) connection->close();
  path.retry.set(now() + path.backoff, [this, ends] { dial(ends); });
  path.backoff = std::min(2 * path.backoff, kMaxBackoff);
  set_state(ends, State::kDown, status);
}

void HixlMover::set_state(Ends ends, State state, const Status& why) {
  Path& path = paths_.at(ends);
  const State before = std::exchange(path.state, state);
  if (before == state) return;
  path.slow_ticks = 0;
  const std::string subject = "HIXL from the peer's " + ends.first.name() + " to " + ends.second.name();
  if (state != State::kUp)
    link_->notice(subject + " is out of order (" + why.text + "); its transfers go through host memory");
  if (state == State::kUp && before != State::kNew) link_->notice(subject + " works again");
  for (const JobPointer& job : std::exchange(path.waiting, {})) {
    if (!job->over()) begin(job);
  }
  // Those that have a leg come back from it. The rest may be waiting for buffers that stray READs hold.
  for_each_job([&](const JobPointer& job) {
    if (state != State::kUp && !job->leg && ends_of(*job->slice.move) == ends)
      fall_back(drop(*job), *fallback_);
  });
}

// HIXL's calls have no timeout, and one link's clean-up can hold up all others' for half a minute. Ticks are
// counted and not timed, so that a pause of this process is not taken for that.
void HixlMover::watch() {
  if (std::exchange(watching_, true)) return;
  watchdog_.set(now() + std::max(link_->terms().liveness, 1.0) / kTicksPerLiveness, [this] { tick(); });
}

void HixlMover::tick() {
  const auto keep = self();
  const bool reader_is_stuck = std::exchange(polls_seen_, fabric_.polls_begun) > fabric_.polls_ended;
  std::vector<Ends> slow;
  for (auto& [ends, path] : paths_) {
    path.slow_ticks = path.state == State::kNew || reader_is_stuck ? path.slow_ticks + 1 : 0;
    if (path.takes_slices() && path.slow_ticks >= kTicksPerLiveness) slow.push_back(ends);
  }
  const Status why{Code::kDevice, "HIXL has not answered within the liveness limit"};
  for (const Ends& ends : slow) {
    if (closed_) return;
    const auto connection = paths_.at(ends).state == State::kUp ? paths_.at(ends).connection : nullptr;
    set_state(ends, State::kSlow, why);
    if (connection) connection->probe(why);
  }
  watching_ = false;
  for_each_job([this](const JobPointer&) { closed_ ? void() : watch(); });
}

}  // namespace kvflow::hixl
