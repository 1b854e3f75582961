// The READs on one connected queue pair. It ends at the first failure, and outlives its owner until the NIC
// can write no more for it.
#pragma once

#include <deque>

#include "backends/rdma/fabric.h"

namespace kvflow {

// One slice. From `SendQueue::start` until `done` it belongs to the progress thread, and its starter must
// keep the cursors' plans and keys alive.
struct Read {
  // From best to worst. A read that meets several keeps the worst.
  enum class Result {
    kLanded,
    kInterrupted,  // It was stopped, or another read broke the queue pair.
    kRefused,      // The source does not know the key.
    kLost,
  };

  std::optional<KeyedCursor> src, dst;  // Both are empty for an empty READ.
  uint64_t left = 0;                    // Bytes still to be posted.
  // Called once, under the engine's lock, after the last write.
  std::function<void(Result)> done;

  std::atomic<bool> stopped{false};  // The one field that the engine sets meanwhile.
  Result result = Result::kLanded;
  int chains_out = 0;
};

// The public calls are made under the engine's lock, and only hand work to the NIC's progress thread.
class SendQueue final : public ProgressThread::Queue,
                        public std::enable_shared_from_this<SendQueue>,
                        Counted {
 public:
  // Called at most once, under the lock, before any read that the failure hit is done.
  using OnBroken = std::function<void(const std::string& why, bool path_failed)>;

  SendQueue(Fabric& fabric, ProgressThread& thread, std::shared_ptr<QueuePair> queue_pair,
            OnBroken on_broken);

  void open();
  void start(std::shared_ptr<Read> read);
  // Begins no further chain of it. What is posted drains, since failing the queue pair would hit other reads.
  void stop(std::shared_ptr<Read> read);
  // Breaks the queue if a request is still out. What has completed counts, however late the thread runs.
  void time_out();
  // Interrupts every read, and does not call `on_broken`. The engine cannot stop until it is closed or
  // broken.
  void close();

  // Reads that have started and are not done.
  size_t load() const { return load_; }

 private:
  struct PostedChain {
    std::shared_ptr<Read> read;
    uint32_t slots;
  };

  // These run on the progress thread, without the lock.
  void poll() override;
  void port_went_down() override { fail("the port went down", true); }
  void post_waiting();
  void complete(const verbs::Completion& completion);
  void interrupt(std::shared_ptr<Read> read);
  void report_if_drained(const std::shared_ptr<Read>& read);
  void fail(const std::string& why, bool path_failed);
  void retire();

  // These run under the lock.
  void flush();
  void finish(Read& read);

  Fabric& fabric_;
  ProgressThread& thread_;

  // The progress thread's own.
  std::shared_ptr<QueuePair> queue_pair_;
  std::deque<std::shared_ptr<Read>> waiting_;
  std::deque<PostedChain> posted_;
  uint32_t slots_ = 0;  // A real NIC frees a request's slot only when a later completion is polled.
  bool broken_ = false, retired_ = false;

  // Guarded by the lock. Retiring empties them and `queue_pair_`, so any thread may destroy what is left.
  OnBroken on_broken_;
  size_t load_ = 0;
  Timer flush_timeout_;
  std::optional<PendingWork> pending_;
};

}  // namespace kvflow
