#include "core/cursor.h"

namespace kvflow {
namespace {

struct Stretch {
  uint64_t begin, end;
  int side;
};

bool sides_meet(std::vector<Stretch> stretches) {
  std::sort(stretches.begin(), stretches.end(), [](auto& a, auto& b) { return a.begin < b.begin; });
  uint64_t reached[2] = {};
  for (const auto& [begin, end, side] : stretches) {
    if (begin < end && begin < reached[1 - side]) return true;
    reached[side] = std::max(reached[side], end);
  }
  return false;
}

}  // namespace

bool overlap(const Plan& one, const MemoryDescriptor& its, const Plan& other,
             const MemoryDescriptor& others) {
  std::vector<Stretch> tensors, runs;
  for (const int side : {0, 1}) {
    for (const Tensor& tensor : (side ? others : its).memory->tensors) {
      tensors.push_back({tensor.address + tensor.low, tensor.address + tensor.high, side});
    }
  }
  if (one.nbytes() == 0 || !sides_meet(std::move(tensors))) return false;
  for (const int side : {0, 1}) {
    const Plan& plan = side ? other : one;
    Cursor cursor(plan, (side ? others : its).memory->bases, 0);
    for (uint64_t left = plan.nbytes(); left > 0;) {
      const Run run = cursor.next(left);
      runs.push_back(
          {reinterpret_cast<uint64_t>(run.at), reinterpret_cast<uint64_t>(run.at + run.nbytes), side});
      left -= run.nbytes;
    }
  }
  return sides_meet(std::move(runs));
}

Cursor::Cursor(const Plan& plan, const Bases& bases, uint64_t offset) : plan_(&plan), bases_(&bases) {
  const auto& sections = plan.sections_;
  while (section_ < sections.size() && offset >= sections[section_].nbytes()) {
    offset -= sections[section_++].nbytes();
  }
  if (section_ < sections.size()) {
    const auto& [pattern, units] = sections[section_];
    const auto& starts = pattern->starts();
    const auto start = std::upper_bound(starts.begin(), starts.end(), offset / units.size()) - 1;
    piece_ = &pattern->pieces()[start - starts.begin()];
    offset -= *start * units.size();
    uint64_t runs = offset / piece_->run;
    offset %= piece_->run;
    for (int i = static_cast<int>(piece_->rank) - 1; i >= 0; --i) {
      index_[i] = runs % piece_->dims[i].count;
      runs /= piece_->dims[i].count;
    }
    unit_ = runs;
  } else {
    const auto& ends = plan.span_ends_;
    span_ = std::upper_bound(ends.begin(), ends.end(), offset) - ends.begin();
    if (span_ > 0) offset -= ends[span_ - 1];
  }
  locate();
  at_ += offset;
  left_ -= offset;
}

void Cursor::carry() {
  if (!piece_) {
    ++span_;
    return locate();
  }
  // `advance` has already run off the end of the innermost dimension.
  for (int i = static_cast<int>(piece_->rank) - 1; i >= 0; --i) {
    index_[i] = 0;
    if (i > 0 && ++index_[i - 1] < piece_->dims[i - 1].count) return locate();
  }
  const auto& [pattern, units] = plan_->sections_[section_];
  if (++unit_ == units.size()) {
    unit_ = 0;
    if (piece_++ == &pattern->pieces().back()) {
      const bool more = ++section_ < plan_->sections_.size();
      piece_ = more ? plan_->sections_[section_].pattern->pieces().data() : nullptr;
    }
  }
  locate();
}

void Cursor::locate() {
  if (!piece_) {
    at_ = (*bases_)[0] + plan_->spans_[span_].offset;
    left_ = plan_->spans_[span_].nbytes;
    return;
  }
  const auto& [pattern, units] = plan_->sections_[section_];
  const uint32_t unit = units[unit_], parts = pattern->parts();
  int64_t offset = piece_->offset + unit / parts * piece_->block_stride + unit % parts * piece_->part_stride;
  for (uint32_t i = 0; i < piece_->rank; ++i) offset += index_[i] * piece_->dims[i].stride;
  at_ = (*bases_)[piece_->tensor] + offset;
  left_ = piece_->run;
}

Cursor::Batch Cursor::fill(iovec* vectors, int capacity, size_t limit) {
  Batch batch;
  while (batch.count < capacity && batch.nbytes < limit) {
    const Run run = next(limit - batch.nbytes);
    vectors[batch.count++] = {run.at, run.nbytes};
    batch.nbytes += run.nbytes;
  }
  return batch;
}

void Cursor::gather(char* into, size_t nbytes) {
  for (char* const end = into + nbytes; into < end;) {
    const Run run = next(end - into);
    std::memcpy(into, run.at, run.nbytes);
    into += run.nbytes;
  }
}

void Cursor::scatter(const char* from, size_t nbytes) {
  for (const char* const end = from + nbytes; from < end;) {
    const Run run = next(end - from);
    std::memcpy(run.at, from, run.nbytes);
    from += run.nbytes;
  }
}

}  // namespace kvflow
