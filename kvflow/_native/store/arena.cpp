#include "store/arena.h"

namespace kvflow::store {

Span Arena::take(uint64_t nbytes) {
  auto best = by_size_.lower_bound({nbytes, 0});
  if (best == by_size_.end()) --best;
  const Span found = unlist(by_offset_.find(best->second));
  if (found.nbytes > nbytes) list({found.offset + nbytes, found.nbytes - nbytes});
  return {found.offset, std::min(found.nbytes, nbytes)};
}

void Arena::free(Span span) {
  if (const auto after = by_offset_.find(span.offset + span.nbytes); after != by_offset_.end())
    span.nbytes += unlist(after).nbytes;
  if (auto before = by_offset_.lower_bound(span.offset);
      before != by_offset_.begin() && (--before, before->first + before->second == span.offset)) {
    const Span merged = unlist(before);
    span = {merged.offset, merged.nbytes + span.nbytes};
  }
  list(span);
}

void Arena::list(Span span) {
  by_offset_.emplace(span.offset, span.nbytes);
  by_size_.emplace(span.nbytes, span.offset);
  free_nbytes_ += span.nbytes;
}

Span Arena::unlist(Extents::iterator extent) {
  const Span span{extent->first, extent->second};
  by_offset_.erase(extent);
  by_size_.erase({span.nbytes, span.offset});
  free_nbytes_ -= span.nbytes;
  return span;
}

}  // namespace kvflow::store
