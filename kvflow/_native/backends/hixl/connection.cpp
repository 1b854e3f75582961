#include "backends/hixl/connection.h"

namespace kvflow::hixl {
namespace {

constexpr int kWindow = 8;
constexpr uint64_t kProbeNbytes = 4 << 10;
constexpr Seconds kTimeoutOnceClosed = 1;
// The most that one poll adds to a READ's wait, so that a pause of this process is not taken for a hang.
constexpr Seconds kMaxElapsed = 0.05;

}  // namespace

Connection::Connection(Fabric& fabric, Instance& instance, std::string peer, Seconds timeout)
    : JobMover(fabric.runtime, {"hixl", "hixl", Mode::kOneSided, Buffers::kNbytes, kWindow}),
      fabric_(fabric),
      instance_(instance),
      peer_(std::move(peer)),
      timeout_(timeout) {}

void Connection::connect(uint64_t their_scratch, Changed changed) {
  their_scratch_ = their_scratch;
  changed_ = std::move(changed);
  probe({});  // A path that connects and carries nothing costs no buffer this way.
  fabric_.take_turn(instance_, peer_, [this, keep = self()] {
    if (closed_) return end({});
    fabric_.opener.offload([this] { instance_.connect(peer_); },
                           [this, keep](const Status& status) {
                             connected_ = status.ok();
                             connected_ ? poll_soon() : end(status);
                           });
  });
}

void Connection::probe(const Status& why) {
  for_each_job([&](const JobPointer& job) { landed(remove(*job), why); });
  reads_.push_back({{instance_.buffers.scratch(), their_scratch_, kProbeNbytes}, nullptr, nullptr});
  poll_soon();
}

void Connection::close() {
  closed_ = true;
  timeout_ = std::min(timeout_, kTimeoutOnceClosed);
  poll_soon();
}

void Connection::begin(const JobPointer& job) {
  if (!failure_.ok()) return landed(remove(*job), failure_);
  const auto& [move, offset, nbytes] = job->slice;
  const auto address = [&](const End& end) {
    return reinterpret_cast<uintptr_t>(end.cursor(job->slice.offset).next(1).at);
  };
  reads_.push_back({{address(move->dst), address(move->src), nbytes}, job, move->view});
  poll_soon();
}

void Connection::poll_soon() {
  if (!connected_ || std::exchange(polling_, true)) return;
  fabric_.reader.run([this, keep = self(), pending = PendingWork(runtime_.monitor), asked = now()] {
    const bool all_issued = reads_.empty() || reads_.back().issued;
    if (all_issued) {
      Monitor::Unlock unlock(runtime_.monitor);
      std::this_thread::sleep_for(std::chrono::microseconds(20));
    }
    const Seconds elapsed = std::min(now() - asked, kMaxElapsed);
    ++fabric_.polls_begun;
    for (auto read = reads_.begin(); read != reads_.end();)
      read = advance(*read, elapsed) ? reads_.erase(read) : std::next(read);
    ++fabric_.polls_ended;
    polling_ = false;
    if (!failure_.ok() || (reads_.empty() && closed_)) return end(failure_);
    if (!reads_.empty()) poll_soon();
  });
}

// Says whether the READ is over, with nothing left to land.
bool Connection::advance(Read& read, Seconds elapsed) {
  const auto wanted = [&] { return read.job ? !read.job->over() : !closed_; };
  if (!read.issued) {
    if (!wanted()) return true;
    if (failure_.ok()) failure_ = issue(read);
    return false;
  }
  bool complete = false;
  read.waited += elapsed;
  const Status status = query(read, complete);
  if (failure_.ok()) failure_ = status;
  if (complete && wanted()) read.job ? landed(remove(*read.job)) : changed_({});
  return complete;
}

Status Connection::issue(Read& read) {
  read.issued = true;
  Monitor::Unlock unlock(runtime_.monitor);
  return attempt([&] { read.request = instance_.read(peer_, read.what); });
}

Status Connection::query(Read& read, bool& complete) {
  const Seconds timeout = timeout_;
  Monitor::Unlock unlock(runtime_.monitor);
  return attempt([&] {
    complete = instance_.is_complete(read.request);
    if (complete || read.waited <= timeout) return;
    char text[64];
    snprintf(text, sizeof text, "a READ did not complete in %g s", timeout);
    throw Failure(Code::kDevice, text);
  });
}

void Connection::end(const Status& why) {
  const bool was_connected = std::exchange(connected_, false);
  retire(std::exchange(reads_, {}), why);
  if (!std::exchange(closed_, true)) changed_(why);
  for_each_job([&](const JobPointer& job) { landed(remove(*job), why); });
  if (!was_connected) return fabric_.end_turn(instance_, peer_);
  fabric_.closer.offload([this] { instance_.disconnect(peer_); },
                         [this, keep = self()](const Status&) { fabric_.end_turn(instance_, peer_); });
}

void Connection::retire(const std::list<Read>& reads, const Status& why) {
  Buffers& buffers = instance_.buffers;
  const size_t before = buffers.pools.incoming.capacity();
  for (const Read& read : reads) {
    if (read.issued) buffers.retire(read.what.local_addr);
  }
  const size_t left = buffers.pools.incoming.capacity();
  if (left == before) return;
  // Not the link's notice, since the usual cause is that the link has ended.
  const std::string text = "HIXL has " + std::to_string(left) + " of " +
                           std::to_string(buffers.pools.incoming.options.max_buffers) +
                           " incoming buffers left on " + buffers.device.name() + " (" + why.text + ")";
  runtime_.events.post(Event::Kind::kWarned, 0, 0, {}, {Code::kDevice, text});
}

}  // namespace kvflow::hixl
