// One HIXL link, which READs from a peer's buffers into ours.
#pragma once

#include <variant>

#include "backends/hixl/fabric.h"
#include "core/job_mover.h"

namespace kvflow::hixl {

// A READ cannot be cancelled, and need not be: it lands only in a buffer, which its move's `view` keeps from
// other use. So a move that is stopped ends at once, and its READ is watched until it completes. If it fails
// or takes too long, its buffer is retired and the connection ends.
class Connection final : public JobMover<std::monostate> {
 public:
  // Called with success when a probe has worked, and with a failure when the connection ends by itself.
  using Changed = std::function<void(const Status&)>;

  Connection(Fabric& fabric, Instance& instance, std::string peer, Seconds timeout);

  // `their_scratch` is the address of the peer's scratch buffer.
  void connect(uint64_t their_scratch, Changed changed);
  // Fails the slices that it has, whose READs go on. Then it READs into the scratch buffer, and calls back if
  // that works.
  void probe(const Status& why);
  // Disconnects once the READs that are out have completed, or after a second. It calls back no more.
  void close() override;

 private:
  struct Read {
    TransferOpDesc what;
    JobPointer job;  // Null for a probe.
    std::shared_ptr<const void> buffer;
    bool issued = false;  // Even if that failed.
    void* request = nullptr;
    Seconds waited = 0;
  };

  void begin(const JobPointer& job) override;
  void interrupt(const JobPointer& job) override { landed(remove(*job)); }

  void poll_soon();
  bool advance(Read& read, Seconds elapsed);
  Status issue(Read& read);
  Status query(Read& read, bool& complete);
  void end(const Status& why);
  void retire(const std::list<Read>& reads, const Status& why);
  std::shared_ptr<Connection> self() { return std::static_pointer_cast<Connection>(shared_from_this()); }

  Fabric& fabric_;
  Instance& instance_;
  const std::string peer_;
  Seconds timeout_;
  uint64_t their_scratch_ = 0;
  Changed changed_;
  std::list<Read> reads_;
  Status failure_;
  bool connected_ = false, polling_ = false, closed_ = false;
};

}  // namespace kvflow::hixl
