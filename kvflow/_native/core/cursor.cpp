#include "core/cursor.h"

namespace kvflow {
namespace {

struct Interval {
  uint64_t begin, end;
  int side;
};

bool sides_overlap(std::vector<Interval> intervals) {
  std::sort(intervals.begin(), intervals.end(), [](auto& a, auto& b) { return a.begin < b.begin; });
  uint64_t reached[2] = {};
  for (const auto& [begin, end, side] : intervals) {
    if (begin < end && begin < reached[1 - side]) return true;
    reached[side] = std::max(reached[side], end);
  }
  return false;
}

}  // namespace

bool overlap(const Plan& one, const MemoryDescriptor& its, const Plan& other,
             const MemoryDescriptor& others) {
  std::vector<Interval> tensors, runs;
  for (const int side : {0, 1}) {
    for (const Tensor& tensor : (side ? others : its).memory->tensors) {
      tensors.push_back({tensor.address + tensor.low, tensor.address + tensor.high, side});
    }
  }
  if (one.nbytes() == 0 || !sides_overlap(std::move(tensors))) return false;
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
  return sides_overlap(std::move(runs));
}

Cursor::Cursor(const Plan& plan, const Bases& bases, uint64_t offset)
    : plan_(&plan.contents()), bases_(&bases) {
  const auto& sections = plan_->sections;
  const auto before = [&](const Section& section) { return section.end() <= offset; };
  section_ = std::partition_point(sections.begin(), sections.end(), before) - sections.begin();
  if (section_ < sections.size()) {
    const Section& section = sections[section_];
    const auto& starts = section.pattern->starts();
    offset -= section.start;
    // By unit, skip whole units, and what is left is a section of one unit.
    const bool by_unit = section.order == Order::kByUnit;
    const uint64_t units = by_unit ? 1 : section.units.size();
    if (by_unit) unit_ = offset / starts.back();
    offset -= unit_ * starts.back();
    const auto start = std::upper_bound(starts.begin(), starts.end(), offset / units) - 1;
    piece_ = &section.pattern->pieces()[start - starts.begin()];
    offset -= *start * units;
    uint64_t runs = offset / piece_->run;
    offset %= piece_->run;
    for (int i = static_cast<int>(piece_->rank) - 1; i >= 0; --i) {
      index_[i] = runs % piece_->dims[i].count;
      runs /= piece_->dims[i].count;
    }
    unit_ += runs;
  } else {
    if (!sections.empty()) offset -= sections.back().end();
    const auto& ends = plan_->span_ends;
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
  const Section& section = plan_->sections[section_];
  const auto& pieces = section.pattern->pieces();
  // Each steps on, or goes back to the first and returns false.
  const auto next_unit = [&] { return ++unit_ < section.units.size() || (unit_ = 0, false); };
  const auto next_piece = [&] { return piece_++ < &pieces.back() || (piece_ = pieces.data(), false); };
  if (!(section.order == Order::kByUnit ? next_piece() || next_unit() : next_unit() || next_piece())) {
    const bool more = ++section_ < plan_->sections.size();
    piece_ = more ? plan_->sections[section_].pattern->pieces().data() : nullptr;
  }
  locate();
}

void Cursor::locate() {
  if (!piece_) {
    at_ = (*bases_)[0] + plan_->spans[span_].offset;
    left_ = plan_->spans[span_].nbytes;
    return;
  }
  const Section& section = plan_->sections[section_];
  const uint32_t unit = section.units[unit_], parts = section.pattern->parts();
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
