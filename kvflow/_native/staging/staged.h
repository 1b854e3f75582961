// Moves that no one mover can make. Each slice takes up to three legs: into a buffer at the source, over the
// wire, and out of a buffer here. Several slices are out at once, so the legs overlap.
#pragma once

#include "core/job_mover.h"
#include "staging/leg.h"
#include "staging/packer.h"

namespace kvflow {

struct StagedSlice {
  Pool::Lent buffer;                  // Ours, unless the destination can take the bytes from the wire.
  std::shared_ptr<void> admission;    // Its place among the few that may have one.
  std::shared_ptr<Exchange> packing;  // The PACK call, until it is answered.
  uint64_t claim = 0;                 // On the source's buffer, which is `packed`.
  MemoryDescriptor packed;
  std::shared_ptr<Leg> leg;
};

// A subclass says which buffers a slice needs, and what the wire is.
class StagedMover : public JobMover<StagedSlice> {
 public:
  void called(uint64_t id, uint8_t verb, Reader& body) override;

 protected:
  static constexpr uint8_t kPackVerb = 0;

  // With no `link`, both ends are this process's own.
  StagedMover(Runtime& runtime, Traits traits, StagingPools& pools, Link* link);

  // Whether the source has to gather this part of its memory.
  virtual bool packs(const End& src) const = 0;
  // Null if the wire can write to the destination itself.
  virtual Pool* incoming(const Move& move) = 0;
  // For the slices that the peer asks this end to gather. May throw.
  virtual Pool& outgoing(Device src) { return pools_.outgoing(src); }
  // What carries the job's middle leg. May throw.
  virtual Mover& wire(const Job& job, Leg& leg);
  // The slice could not have a buffer here, or its middle leg has failed.
  virtual void wire_failed(const JobPointer& job, const Status& why) { finish(job, why); }

  void begin(const JobPointer& job) override;
  // Ends the job, and gives its slice for `landed` or `fall_back`.
  Slice drop(Job& job);

  StagingPools& pools_;
  Link* const link_;

 private:
  void interrupt(const JobPointer& job) final { job->leg ? job->leg->stop() : finish(job, {}); }

  void admit();
  void ask_to_pack(const JobPointer& job);
  void fetch(const JobPointer& job);
  void store(const JobPointer& job);
  void release_packed(Job& job);
  void finish(JobPointer job, const Status& status) { landed(drop(*job), status); }

  std::shared_ptr<Packer> packer_;
  std::deque<JobPointer> unbuffered_;
  size_t admitted_ = 0;
};

}  // namespace kvflow
