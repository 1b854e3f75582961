// Walks a Plan from any byte offset, and yields runs with their neighbours merged.
#pragma once

#include <sys/uio.h>

#include "core/plan.h"

namespace kvflow {

struct Run {
  char* at;
  size_t nbytes;
};

class Cursor {
 public:
  // `offset` lies inside the plan, and callers never ask for more than it holds.
  Cursor(const Plan& plan, const Bases& bases, uint64_t offset);

  // The next run, of at most `limit` bytes.
  Run next(size_t limit) { return take<false>(limit); }
  // The same, but never merged across tensors.
  Run next_in_tensor(size_t limit) { return take<true>(limit); }
  size_t last_tensor() const { return last_tensor_; }

  // How many of the next runs are known to be `width` bytes long and `pitch` apart, from `at` in the last
  // tensor. It looks no further than the innermost dimension, and leaves out the last run, which may merge.
  size_t evenly_spaced(const char* at, size_t width, size_t pitch) const {
    if (!piece_ || piece_->rank == 0 || at_ != at || left_ != width || tensor() != last_tensor_) return 0;
    const Dim& inner = piece_->dims[piece_->rank - 1];
    const bool alike = size_t(piece_->run) == width && size_t(inner.stride) == pitch && pitch != width;
    return alike ? inner.count - index_[piece_->rank - 1] - 1 : 0;
  }
  // Passes over some of those.
  void skip_runs(size_t count) {
    index_[piece_->rank - 1] += count;
    at_ += count * piece_->dims[piece_->rank - 1].stride;
  }

  struct Batch {
    int count = 0;
    size_t nbytes = 0;
  };

  // Describes the next `limit` bytes, or as many as `capacity` vectors hold.
  Batch fill(iovec* vectors, int capacity, size_t limit);

  void gather(char* into, size_t nbytes);
  void scatter(const char* from, size_t nbytes);

 private:
  template <bool kOneTensor>
  Run take(size_t limit) {
    if (left_ == 0) advance();
    if (kOneTensor) last_tensor_ = tensor();
    Run run{at_, 0};
    do {
      const size_t step = std::min(left_, limit - run.nbytes);
      run.nbytes += step;
      at_ += step;
      left_ -= step;
      if (run.nbytes == limit) break;
      advance();
    } while (at_ == run.at + run.nbytes && (!kOneTensor || tensor() == last_tensor_));
    return run;
  }

  size_t tensor() const { return piece_ ? piece_->tensor : 0; }

  void advance() {
    // The innermost dimension is the hot case: token-major heads make runs of a few hundred bytes.
    if (piece_ && piece_->rank > 0) {
      const Dim& inner = piece_->dims[piece_->rank - 1];
      if (++index_[piece_->rank - 1] < inner.count) {
        left_ = piece_->run;
        at_ += inner.stride - piece_->run;
        return;
      }
    }
    carry();
  }

  void carry();
  void locate();

  const Plan::Contents* plan_;
  const Bases* bases_;
  size_t section_ = 0;
  const Piece* piece_ = nullptr;  // Null among the spans.
  size_t unit_ = 0;
  int64_t index_[Piece::kMaxDims] = {};
  size_t span_ = 0;
  char* at_ = nullptr;
  size_t left_ = 0;
  size_t last_tensor_ = 0;
};

// Whether two plans touch a common byte. It walks every run, unless their tensors lie apart, so call it
// without the lock.
bool overlap(const Plan& one, const MemoryDescriptor& its, const Plan& other, const MemoryDescriptor& others);

}  // namespace kvflow
