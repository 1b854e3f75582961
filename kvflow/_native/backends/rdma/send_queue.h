// The READs on one connected queue pair. It ends at the first failure, and outlives its owner until the NIC
// is still.
#pragma once

#include <deque>

#include "backends/rdma/chain.h"
#include "backends/rdma/fabric.h"

namespace kvflow {

struct Read {
  enum class Result {
    kLanded,
    kInterrupted,  // By a fence, or by a neighbour's failure.
    kRefused,      // The source does not know the key.
    kLost,
  };

  std::optional<KeyedCursor> src, dst;
  uint64_t left = 0;
  // Called once, after the last write.
  std::function<void(Result)> done;

  Result result = Result::kLanded;
  int chains_out = 0;
};

class SendQueue : public std::enable_shared_from_this<SendQueue>, Counted {
 public:
  // Is told once, and whether the path itself is at fault.
  using Broke = std::function<void(const std::string& why, bool path_failed)>;

  SendQueue(Fabric& fabric, std::shared_ptr<QueuePair> queue_pair, Broke broke);

  void open();
  void start(std::shared_ptr<Read> read);
  // Posts no more of it. What is posted drains, since failing the queue pair would hit its neighbours.
  void stop(const std::shared_ptr<Read>& read);
  void abandon(const std::string& why, bool path_failed);

  size_t load() const { return load_; }

 private:
  struct Posted {
    std::shared_ptr<Read> read;
    uint32_t slots;
  };

  void fill();
  void complete();
  void completed(const verbs::Completion& completion);
  void report_if_still(const std::shared_ptr<Read>& read);
  void retire();

  Fabric& fabric_;
  std::shared_ptr<QueuePair> queue_pair_;
  Broke broke_;
  std::deque<std::shared_ptr<Read>> waiting_;
  std::deque<Posted> posted_;
  uint32_t slots_ = 0;  // A real NIC frees a request's slot only when a later completion is polled.
  size_t load_ = 0;
  bool broken_ = false;
  Timer flush_timeout_;
  std::optional<PendingWork> pending_;
};

}  // namespace kvflow
