// A mover whose slices take several steps. Each has a job, which holds its `State` between them.
#pragma once

#include "core/mover.h"

namespace kvflow {

// A job that is not over keeps its move, and so the mover, alive.
template <class State>
class JobMover : public Mover {
 protected:
  struct Job : State {
    Slice slice;
    std::optional<typename std::list<std::shared_ptr<Job>>::iterator> place;

    bool over() const { return !place; }
  };
  using JobPointer = std::shared_ptr<Job>;

  using Mover::Mover;

  virtual void begin(const JobPointer& job) = 0;
  // Its move has been stopped. Ends the job as soon as that is safe.
  virtual void interrupt(const JobPointer& job) = 0;

  // Ends the job, and gives its slice for `landed` or `fall_back`.
  Slice remove(Job& job) {
    const Slice slice = job.slice;
    jobs_.erase(*std::exchange(job.place, std::nullopt));
    return slice;
  }

  // `visit` may end any job.
  template <class Visit>
  void for_each_job(Visit&& visit) {
    for (const JobPointer& job : std::vector(jobs_.begin(), jobs_.end())) {
      if (!job->over()) visit(job);
    }
  }

 private:
  void post(const Slice& slice) final {
    const auto job = std::make_shared<Job>();
    job->slice = slice;
    job->place = jobs_.insert(jobs_.end(), job);
    begin(job);
  }

  void fence(Move& move) final {
    for_each_job([&](const JobPointer& job) {
      if (job->slice.move == &move) interrupt(job);
    });
  }

  std::list<JobPointer> jobs_;
};

}  // namespace kvflow
