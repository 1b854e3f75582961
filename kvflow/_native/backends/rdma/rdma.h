// The `rdma` transport: the receiver READs, while the source holds the transfer open to confirm it
// afterwards.
#pragma once

#include "backends/rdma/rails.h"
#include "backends/rdma/responder.h"
#include "core/job_mover.h"

namespace kvflow {

struct RdmaSlice {
  int attempts = 0;
  std::shared_ptr<MemoryRegion> destination;
  std::shared_ptr<const Keys> source_keys;
  bool wants_rail = false;
  std::shared_ptr<SendQueue> send_queue;
  std::shared_ptr<Read> read;
};

// The engine's lock guards all of it. Each slice goes to a NIC's progress thread as a `Read`.
class RdmaMover : public JobMover<RdmaSlice> {
 public:
  // `fallback` takes the slices that RDMA cannot move. It may be null. `told` is as for `Rails`.
  RdmaMover(Fabric& fabric, RdmaPeer peer, AddressBook told, std::shared_ptr<Mover> fallback);

  bool needs_packing(const End& src) const override;
  bool needs_bounce(const End& dst) const override { return !dst.pinnable(); }
  void open() override;
  bool usable() const override { return !fallback_ || rails_->any_expected(); }
  void when_ready(std::function<void(const Status&)> ready) override;
  bool attach(Move& move) override { return move.src.descriptor.memory != nullptr; }
  void called(uint64_t id, uint8_t verb, Reader& body) override;
  void forget(uint64_t memory) override;
  int beat() override;
  void close() override;

 private:
  struct KnownKeys {
    std::shared_ptr<const Keys> keys;
    std::vector<JobPointer> waiting;
  };

  void begin(const JobPointer& job) override { advance(job); }
  void interrupt(const JobPointer& job) override {
    job->read ? job->send_queue->stop(job->read) : landed(drop(*job));
  }

  void advance(const JobPointer& job);
  void register_destination(const JobPointer& job);
  void fetch_keys(const JobPointer& job);
  void start_read(const JobPointer& job, Rail& rail);
  void read_ended(const JobPointer& job, Read::Result result);
  void give_up(const JobPointer& job, const Status& why);
  Slice drop(Job& job);
  void rails_changed();
  Status no_path() const;
  std::shared_ptr<RdmaMover> self() { return std::static_pointer_cast<RdmaMover>(shared_from_this()); }

  Fabric& fabric_;
  Link& link_;
  std::shared_ptr<Mover> fallback_;
  std::shared_ptr<Rails> rails_;
  std::shared_ptr<Responder> responder_;
  std::unordered_map<uint64_t, KnownKeys> keys_;  // By the peer's memory.
  std::vector<std::function<void(const Status&)>> ready_;
  std::string last_notice_;
  bool was_usable_ = true;
};

}  // namespace kvflow
