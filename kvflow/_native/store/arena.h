// Hands out a node's bytes. A value may lie in several extents, so free space is never stranded.
#pragma once

#include <map>
#include <set>

#include "core/plan.h"

namespace kvflow::store {

// Mirrors store/wire.py.
constexpr uint64_t kGranule = 256;

// What a value of that size takes.
inline uint64_t rounded(uint64_t nbytes) {
  return nbytes ? (nbytes + kGranule - 1) / kGranule * kGranule : kGranule;
}

class Arena {
 public:
  explicit Arena(uint64_t nbytes) { free({0, nbytes}); }

  uint64_t free_nbytes() const { return free_nbytes_; }
  size_t free_extents() const { return by_offset_.size(); }

  // The start of the smallest extent that holds `nbytes`, or else the whole of the largest. One must be free.
  Span take(uint64_t nbytes);
  void free(Span span);

 private:
  using Extents = std::map<uint64_t, uint64_t>;

  void list(Span span);
  Span unlist(Extents::iterator extent);

  Extents by_offset_;
  std::set<std::pair<uint64_t, uint64_t>> by_size_;  // Each with its offset.
  uint64_t free_nbytes_ = 0;
};

}  // namespace kvflow::store
