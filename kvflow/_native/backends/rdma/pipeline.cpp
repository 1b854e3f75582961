#include "backends/rdma/pipeline.h"

namespace kvflow {

Pipeline::Pipeline(Fabric& fabric, std::shared_ptr<QueuePair> queue_pair, Broke broke)
    : fabric_(fabric),
      queue_pair_(std::move(queue_pair)),
      broke_(std::move(broke)),
      patience_(fabric.runtime.reactor) {}

void Pipeline::open() {
  fabric_.on_completion[queue_pair_->tag] = [self = shared_from_this()] { self->complete(); };
  queue_pair_->arm();
}

void Pipeline::start(std::shared_ptr<Read> read) {
  ++load_;
  waiting_.push_back(std::move(read));
  fill();
}

void Pipeline::stop(const std::shared_ptr<Read>& read) {
  const auto place = std::find(waiting_.begin(), waiting_.end(), read);
  if (place == waiting_.end()) return;
  waiting_.erase(place);
  read->result = std::max(read->result, Read::Result::kInterrupted);
  report_if_still(read);
}

void Pipeline::fill() {
  thread_local const auto chain = std::make_unique<Chain>();
  Fabric::Counters& counters = fabric_.counters;
  while (!waiting_.empty()) {
    const Nic& nic = queue_pair_->nic;
    // Waiting for a quarter keeps chains long, and the rest keeps the NIC busy meanwhile.
    if (nic.depth - slots_ <= nic.depth / 4) return;
    const auto read = waiting_.front();
    const Chain::Limits limits{std::min(nic.depth - slots_, nic.depth / 4 + 1), nic.scatter,
                               nic.most_read_nbytes};
    const uint32_t count = chain->build(read->src ? &*read->src : nullptr, read->dst ? &*read->dst : nullptr,
                                        read->left, limits);
    if (read->left == 0) waiting_.pop_front();
    counters.cold_starts += slots_ == 0;
    counters.requests += count;
    ++counters.doorbells;
    counters.most_slots = std::max<uint64_t>(counters.most_slots, slots_ += count);
    ++read->chains_out;
    posted_.push_back({read, count});
    if (!queue_pair_->post(chain->first())) {
      read->result = Read::Result::kLost;
      return abandon("the NIC refused a request", true);
    }
  }
}

void Pipeline::complete() {
  constexpr int kBatch = 32;
  verbs::Completion completions[kBatch];
  queue_pair_->arm();
  int count = 0;
  do {
    count = queue_pair_->poll(completions, kBatch);
    for (int i = 0; i < count && !posted_.empty(); ++i) completed(completions[i]);
  } while (count > 0 && queue_pair_);
  if (count < 0) abandon("the completion queue failed", true);
  fill();
}

void Pipeline::completed(const verbs::Completion& completion) {
  ++fabric_.counters.completions;
  // Requests complete in order, so even an unsignalled one that fails belongs to the oldest chain.
  const auto [read, slots] = posted_.front();
  if (completion.status != verbs::kSuccess) {
    const bool refused = completion.status == verbs::kAccessRefused;
    // A port that goes down flushes its requests with no first cause.
    const auto result = broken_   ? Read::Result::kInterrupted
                        : refused ? Read::Result::kRefused
                                  : Read::Result::kLost;
    read->result = std::max(read->result, result);
    abandon(verbs::library().ibv_wc_status_str(completion.status), !refused);
  }
  if (completion.wr_id != Chain::kLast) return;
  posted_.pop_front();
  slots_ -= slots;
  --read->chains_out;
  if (waiting_.empty() || waiting_.front() != read) report_if_still(read);
  if (broken_ && posted_.empty()) retire();
}

void Pipeline::report_if_still(const std::shared_ptr<Read>& read) {
  if (read->chains_out > 0) return;
  --load_;
  fabric_.runtime.monitor.defer([read] { std::exchange(read->done, nullptr)(read->result); });
}

void Pipeline::abandon(const std::string& why, bool path_failed) {
  // A dead device flushes nothing.
  constexpr Seconds kMaxFlush = 2;
  if (std::exchange(broken_, true)) return;
  const auto keep = shared_from_this();
  // Its owner hears first, so that the reads that come back find it gone.
  std::exchange(broke_, nullptr)(why, path_failed);
  while (!waiting_.empty()) stop(std::shared_ptr(waiting_.front()));
  if (posted_.empty()) return retire();
  // Bytes may land between the error state and a request's flush, but never after that.
  pending_.emplace(fabric_.runtime.monitor);
  fabric_.offload(Fabric::kStopping, [queue_pair = queue_pair_] { queue_pair->fail(); });
  patience_.set(now() + kMaxFlush, [this] { retire(); });
}

void Pipeline::retire() {
  const auto keep = shared_from_this();
  patience_.clear();
  fabric_.on_completion.erase(queue_pair_->tag);
  queue_pair_->after_closing = [keep, unflushed = std::exchange(posted_, {})] {
    for (const auto& [read, slots] : unflushed) {
      read->result = std::max(read->result, Read::Result::kInterrupted);
      --read->chains_out;
      keep->report_if_still(read);
    }
  };
  queue_pair_.reset();
  pending_.reset();
}

}  // namespace kvflow
