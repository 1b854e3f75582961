// Moves that no one mover can make. Each slice takes up to three legs: into a buffer at the source, over the
// wire, and out of a buffer here. Several slices are out at once, so the legs overlap.
#pragma once

#include "staging/leg.h"
#include "staging/packer.h"

namespace kvflow {

class StagedMover : public Mover {
 public:
  enum class Purpose {
    kDevices,    // One end or both are in device memory.
    kShortRuns,  // The back end would need a request for each run of the source.
  };

  // With no `link`, both ends are this process's own.
  StagedMover(Runtime& runtime, StagingPools& pools, Link* link, Purpose purpose);

  bool attach(Move& move) override;
  void called(uint64_t id, uint8_t verb, Reader& body) override;

 private:
  struct Job {
    Slice slice;
    std::optional<std::list<std::shared_ptr<Job>>::iterator> place;  // Empty once it is over.
    bool admitted = false;
    Pool::Lent buffer;
    std::shared_ptr<Exchange> packing;
    uint64_t loan = 0;
    MemoryDescriptor lent;
    std::shared_ptr<Leg> leg;
  };
  using JobPointer = std::shared_ptr<Job>;

  void post(const Slice& slice) override;
  void fence(Move& move) override;

  void admit();
  void ask_to_pack(const JobPointer& job);
  void fetch(const JobPointer& job);
  void store(const JobPointer& job);
  void run(const JobPointer& job, Mover& mover, std::function<void()> next);
  void return_loan(Job& job);
  void finish(JobPointer job, const Status& status);

  StagingPools& pools_;
  Link* const link_;
  const Purpose purpose_;
  std::shared_ptr<Packer> packer_;
  std::list<JobPointer> jobs_;
  std::deque<JobPointer> unbuffered_;
  size_t buffered_ = 0;
};

}  // namespace kvflow
