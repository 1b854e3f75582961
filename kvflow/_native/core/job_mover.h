// A mover whose slices take several steps. Each has a job, which holds its `State` between them.
#pragma once

#include "core/mover.h"

namespace kvflow {

// A job that is not over keeps its move, and so the mover, alive.
template <class State>
class JobMover : public Mover {
 protected:
  struct Job;
  using JobPointer = std::shared_ptr<Job>;
  // By move, since small moves pass the window, and stopping one must not walk all the others.
  using Jobs = std::multimap<const Move*, JobPointer>;

  struct Job : State {
    Slice slice;
    std::optional<typename Jobs::iterator> place;

    bool over() const { return !place; }
  };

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
    visit_all({jobs_.begin(), jobs_.end()}, visit);
  }

 private:
  template <class Visit>
  static void visit_all(std::pair<typename Jobs::iterator, typename Jobs::iterator> range, Visit&& visit) {
    for (const auto& [move, job] : std::vector(range.first, range.second)) {
      if (!job->over()) visit(job);
    }
  }

  void post(const Slice& slice) final {
    const auto job = std::make_shared<Job>();
    job->slice = slice;
    job->place = jobs_.emplace(slice.move, job);
    begin(job);
  }

  void fence(Move& move) final {
    visit_all(jobs_.equal_range(&move), [this](const JobPointer& job) { interrupt(job); });
  }

  Jobs jobs_;
};

}  // namespace kvflow
