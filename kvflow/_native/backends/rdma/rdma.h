// The `rdma` transport: the receiver READs, while the source holds the transfer open to confirm it
// afterwards.
#pragma once

#include "backends/rdma/rails.h"
#include "backends/rdma/responder.h"

namespace kvflow {

// The engine's lock guards all of it. Each slice goes to a NIC's progress thread as a `Read`.
class RdmaMover : public Mover {
 public:
  // `fallback` takes the slices that RDMA cannot move. It may be null.
  RdmaMover(Fabric& fabric, Link& link, std::vector<PortAddress> theirs, std::shared_ptr<Mover> fallback);

  void open() override;
  bool usable() const override { return !fallback_ || rails_->any(&Rails::Rail::expected); }
  void when_ready(std::function<void(const Status&)> ready) override;
  bool attach(Move& move) override;
  void called(uint64_t id, uint8_t verb, Reader& body) override;
  void forget(uint64_t memory) override;
  int beat() override;
  void close() override;

 private:
  struct Job;
  using Jobs = std::list<std::shared_ptr<Job>>;

  // A slice, from when it is posted until it has landed or been passed on.
  struct Job {
    Slice slice;
    std::optional<Jobs::iterator> place;  // Empty once it is over.
    int attempts = 0;

    std::shared_ptr<MemoryRegion> destination;
    std::shared_ptr<const Keys> source_keys;

    bool wants_rail = false;
    std::shared_ptr<SendQueue> send_queue;
    std::shared_ptr<Read> read;
  };

  struct KnownKeys {
    std::shared_ptr<const Keys> keys;
    std::vector<std::shared_ptr<Job>> waiting;
  };

  void post(const Slice& slice) override;
  void fence(Move& move) override;

  void advance(const std::shared_ptr<Job>& job);
  void register_destination(const std::shared_ptr<Job>& job);
  void fetch_keys(const std::shared_ptr<Job>& job);
  void start_read(const std::shared_ptr<Job>& job, const Rails::Rail& rail);
  void read_ended(const std::shared_ptr<Job>& job, Read::Result result);
  void give_up(const std::shared_ptr<Job>& job, const Status& why);
  Slice drop(Job& job);
  void rails_changed();
  Status no_path() const;
  std::shared_ptr<RdmaMover> self() { return std::static_pointer_cast<RdmaMover>(shared_from_this()); }

  Fabric& fabric_;
  Link& link_;
  std::shared_ptr<Mover> fallback_;
  std::shared_ptr<Rails> rails_;
  std::shared_ptr<Responder> responder_;
  Jobs jobs_;
  std::unordered_map<uint64_t, KnownKeys> keys_;  // By the peer's memory.
  std::vector<std::function<void(const Status&)>> ready_;
  std::string last_notice_;
  bool was_usable_ = true;
};

}  // namespace kvflow
