#include "backends/hixl/connection.h"

namespace kvflow::hixl {
namespace {

constexpr int kWindow = 8;
constexpr uint64_t kFirstReadNbytes = 4 << 10;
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
  changed_ = std::move(changed);
  // A path that connects and carries nothing costs no buffer this way.
  reads_.push_back({{instance_.buffers.scratch(), their_scratch, kFirstReadNbytes}, nullptr, nullptr});
  fabric_.take_turn(instance_, peer_, [this, keep = self()] {
    if (!changed_) return end({});
    fabric_.control.offload([this] { instance_.connect(peer_); },
                            [this, keep](const Status& status) {
                              connected_ = status.ok();
                              connected_ ? poll_soon() : end(status);
                            });
  });
}

void Connection::close() {
  changed_ = nullptr;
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
    for (auto read = reads_.begin(); read != reads_.end();)
      read = poll(*read, elapsed) ? reads_.erase(read) : std::next(read);
    polling_ = false;
    if (!failure_.ok() || (reads_.empty() && !changed_)) return end(failure_);
    if (!reads_.empty()) poll_soon();
  });
}

// Takes the READ a step on, and says whether it is over with nothing left to land.
bool Connection::poll(Read& read, Seconds elapsed) {
  const bool wanted = read.job ? !read.job->over() : changed_ != nullptr;
  if (!read.issued && (!wanted || !failure_.ok())) return !wanted;
  bool complete = false;
  Status status;
  {
    const bool issued = std::exchange(read.issued, true);
    Monitor::Unlock unlock(runtime_.monitor);
    status = attempt([&] {
      if (issued) complete = instance_.is_complete(read.request);
      if (!issued) read.request = instance_.read(peer_, read.what);
    });
  }
  if (status.ok() && !complete && (read.waited += elapsed) > timeout_) {
    char text[64];
    snprintf(text, sizeof text, "a READ did not complete in %g s", timeout_);
    status = {Code::kDevice, text};
  }
  if (failure_.ok()) failure_ = status;
  if (complete && read.job && !read.job->over()) landed(remove(*read.job));
  if (complete && !read.job && changed_) Changed{changed_}({});
  return complete;
}

void Connection::end(const Status& why) {
  const bool was_connected = std::exchange(connected_, false);
  const auto reads = std::exchange(reads_, {});
  for (const Read& read : reads) {
    if (read.issued) instance_.buffers.retire(read.what.local_addr);
  }
  if (const Changed changed = std::exchange(changed_, nullptr)) changed(why);
  for_each_job([&](const JobPointer& job) { landed(remove(*job), why); });
  if (!was_connected) return fabric_.end_turn(instance_, peer_);
  fabric_.control.offload([this] { instance_.disconnect(peer_); },
                          [this, keep = self()](const Status&) { fabric_.end_turn(instance_, peer_); });
}

}  // namespace kvflow::hixl
