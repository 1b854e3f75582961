#include "backends/rdma/send_queue.h"

namespace kvflow {

SendQueue::SendQueue(Fabric& fabric, ProgressThread& thread, std::shared_ptr<QueuePair> queue_pair,
                     OnBroken on_broken)
    : fabric_(fabric),
      thread_(thread),
      queue_pair_(std::move(queue_pair)),
      on_broken_(std::move(on_broken)),
      flush_timeout_(fabric.runtime.reactor),
      pending_(fabric.runtime.monitor) {}

void SendQueue::open() {
  thread_.submit([this, self = shared_from_this()] {
    thread_.queues[queue_pair_.get()] = self;
    queue_pair_->arm();
  });
}

void SendQueue::start(std::shared_ptr<Read> read) {
  ++load_;
  thread_.submit([this, keep = shared_from_this(), read = std::move(read)] {
    waiting_.push_back(read);
    broken_ ? interrupt(read) : post_waiting();
  });
}

void SendQueue::stop(std::shared_ptr<Read> read) {
  // The flag takes effect in the middle of a round. The task spares the read a wait for free slots.
  read->stopped = true;
  thread_.submit([this, keep = shared_from_this(), read = std::move(read)] { interrupt(read); });
}

void SendQueue::time_out() {
  thread_.submit([this, keep = shared_from_this()] {
    if (!retired_) poll();
    if (!posted_.empty()) fail("the peer's port does not answer", true);
  });
}

void SendQueue::close() {
  on_broken_ = nullptr;
  thread_.submit([this, keep = shared_from_this()] { fail({}, false); });
}

void SendQueue::post_waiting() {
  ProgressThread::Counters& counters = thread_.counters;
  while (!waiting_.empty()) {
    const Nic& nic = queue_pair_->nic;
    // Waiting until a quarter of the slots are free keeps chains long, while the rest keep the NIC busy.
    if (nic.depth - slots_ <= nic.depth / 4) return;
    // After a pause of the process this reads the links, and so stops pushes that were aborted meanwhile.
    fabric_.runtime.monitor.enter_if_due();
    const auto read = waiting_.front();
    if (read->stopped) {
      interrupt(read);
      continue;
    }
    const Chain::Limits limits{std::min(nic.depth - slots_, nic.depth / 4 + 1), nic.scatter,
                               nic.max_read_nbytes};
    const uint32_t count = thread_.chain.build(read->src ? &*read->src : nullptr,
                                               read->dst ? &*read->dst : nullptr, read->left, limits);
    if (read->left == 0) waiting_.pop_front();
    counters.cold_starts += slots_ == 0;
    counters.requests += count;
    ++counters.doorbells;
    slots_ += count;
    if (slots_ > counters.max_slots) counters.max_slots = slots_;
    ++read->chains_out;
    posted_.push_back({read, count});
    if (!queue_pair_->post(thread_.chain.first())) {
      read->result = Read::Result::kLost;
      return fail("the NIC refused a request", true);
    }
  }
}

void SendQueue::poll() {
  constexpr int kBatch = 32;
  verbs::Completion completions[kBatch];
  queue_pair_->arm();
  int count = 0;
  do {
    count = queue_pair_->poll(completions, kBatch);
    for (int i = 0; i < count && !posted_.empty(); ++i) complete(completions[i]);
  } while (count > 0 && !retired_);
  if (count < 0) fail("the completion queue failed", true);
  post_waiting();
}

void SendQueue::complete(const verbs::Completion& completion) {
  ++thread_.counters.completions;
  // Requests complete in order, so even an unsignalled one that fails belongs to the oldest chain.
  const auto [read, slots] = posted_.front();
  if (completion.status != verbs::kSuccess) {
    const bool refused = completion.status == verbs::kAccessRefused;
    // A flush counts as a loss if it is the first error, as when the port goes down.
    const auto result = broken_   ? Read::Result::kInterrupted
                        : refused ? Read::Result::kRefused
                                  : Read::Result::kLost;
    read->result = std::max(read->result, result);
    fail(queue_pair_->nic.lib.ibv_wc_status_str(completion.status), !refused);
  }
  if (completion.wr_id != Chain::kLast) return;
  posted_.pop_front();
  slots_ -= slots;
  --read->chains_out;
  report_if_drained(read);
  if (broken_ && posted_.empty()) retire();
}

void SendQueue::interrupt(std::shared_ptr<Read> read) {
  const auto place = std::find(waiting_.begin(), waiting_.end(), read);
  if (place == waiting_.end()) return;
  waiting_.erase(place);
  read->left = 0;
  read->result = std::max(read->result, Read::Result::kInterrupted);
  report_if_drained(read);
}

void SendQueue::report_if_drained(const std::shared_ptr<Read>& read) {
  if (read->left > 0 || read->chains_out > 0) return;
  thread_.report([this, keep = shared_from_this(), read] { finish(*read); });
}

void SendQueue::finish(Read& read) {
  --load_;
  std::exchange(read.done, nullptr)(read.result);
}

void SendQueue::fail(const std::string& why, bool path_failed) {
  if (std::exchange(broken_, true)) return;
  // The owner is told first, so that it does not retry the interrupted reads on this queue.
  thread_.report([this, keep = shared_from_this(), why, path_failed] {
    if (on_broken_) std::exchange(on_broken_, nullptr)(why, path_failed);
    if (!retired_) flush();
  });
  while (!waiting_.empty()) interrupt(waiting_.front());
  if (posted_.empty()) retire();
}

// Bytes may land between the error state and a request's flush, but never after that.
void SendQueue::flush() {
  // A dead device flushes nothing, so after this long the queue pair is destroyed instead.
  constexpr Seconds kMaxFlush = 2;
  fabric_.offload(Fabric::kStopping, [queue_pair = queue_pair_] { queue_pair->fail(); });
  flush_timeout_.set(now() + kMaxFlush,
                     [this] { thread_.submit([this, keep = shared_from_this()] { retire(); }); });
}

void SendQueue::retire() {
  if (std::exchange(retired_, true)) return;
  thread_.report([this, keep = shared_from_this(), unflushed = std::exchange(posted_, {})] {
    // Only destroying the queue pair stops the chains that were never flushed.
    queue_pair_->after_closing = [this, keep, unflushed] {
      for (const auto& [read, slots] : unflushed) {
        read->result = std::max(read->result, Read::Result::kInterrupted);
        if (--read->chains_out == 0) finish(*read);
      }
    };
    queue_pair_.reset();
    flush_timeout_.clear();
    pending_.reset();
  });
  thread_.queues.erase(queue_pair_.get());
}

}  // namespace kvflow
