// Moves that no one mover can make. Each slice takes up to three legs: into a buffer at the source, over the
// wire, and out of a buffer here. Several slices are out at once, so the legs overlap.
#pragma once

#include "core/job_mover.h"
#include "staging/leg.h"
#include "staging/packer.h"

namespace kvflow {

struct StagedSlice {
  bool admitted = false;
  Pool::Lent buffer;                  // Ours, unless the destination can take the bytes from the wire.
  std::shared_ptr<Exchange> packing;  // The PACK call, until it is answered.
  uint64_t claim = 0;                 // On the source's buffer, which is `packed`.
  MemoryDescriptor packed;
  std::shared_ptr<Leg> leg;
};

class StagedMover : public JobMover<StagedSlice> {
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
  void begin(const JobPointer& job) override;
  void interrupt(const JobPointer& job) override { job->leg ? job->leg->stop() : finish(job, {}); }

  void admit();
  void ask_to_pack(const JobPointer& job);
  void fetch(const JobPointer& job);
  void store(const JobPointer& job);
  void run(const JobPointer& job, Mover& mover, std::function<void()> next);
  void release_packed(Job& job);
  void finish(JobPointer job, const Status& status);

  StagingPools& pools_;
  Link* const link_;
  const Purpose purpose_;
  std::shared_ptr<Packer> packer_;
  std::deque<JobPointer> unbuffered_;
  size_t buffered_ = 0;
};

}  // namespace kvflow
