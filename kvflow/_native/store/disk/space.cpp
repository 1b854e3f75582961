// Where a value goes, and what makes way for it.
#include <algorithm>

#include "store/disk/ledger.h"

namespace kvflow::store::disk {
namespace {

constexpr size_t kMaxSlots = 65536, kMaxQueuedWrites = 8192;
constexpr uint64_t kMaxQueuedNbytes = 32 << 20;
// A rate that went unused can be made up for, by this much.
constexpr Seconds kBurst = 0.1;

uint64_t segment_nbytes(uint64_t share) {
  return std::clamp<uint64_t>(share / 64, 64 << 10, uint64_t{1} << kOffsetBits);
}

bool same(const Format& a, const Format& b) {
  return &a == &b || (a.id == b.id && a.family == b.family && a.description == b.description);
}

}  // namespace

uint64_t Ledger::used_nbytes(const Volume& volume) const {
  return round_up(Header::kNbytes) + volume.segments_nbytes + volume.notes_nbytes;
}

bool Ledger::has_room(const Volume& volume, Seconds time) const {
  return time >= volume.retry_at && volume.writes.size() < kMaxQueuedWrites &&
         volume.writes_nbytes < std::min(kMaxQueuedNbytes, share / 4);
}

bool Ledger::has_room() const {
  const Seconds time = now();
  return !stopped && time >= rate_allows_at_ &&
         std::any_of(volumes.begin(), volumes.end(),
                     [&](const Volume& volume) { return has_room(volume, time); });
}

bool Ledger::ask_for_room() {
  const bool answer = has_room();
  had_room_ &= answer;
  return answer;
}

// Folders age together, unless one is slow or failing.
Volume& Ledger::choose_volume() {
  const Seconds time = now();
  const auto rank = [&](const Volume& volume) {
    return std::tuple(!has_room(volume, time), time < volume.retry_at, volume.appended_nbytes);
  };
  return *std::min_element(volumes.begin(), volumes.end(),
                           [&](const Volume& a, const Volume& b) { return rank(a) < rank(b); });
}

Location Ledger::write(std::shared_ptr<Write> write, Disk::Owner owner) {
  Record& record = write->entry.record;
  Volume& volume = choose_volume();
  const uint64_t entry_nbytes = Frames::nbytes_of(record), format_nbytes = Frames::nbytes_of(*record.format);
  const uint64_t index_nbytes = entry_nbytes + format_nbytes;
  const uint64_t usable = share - round_up(Header::kNbytes) - volume.notes.limit();
  const auto fits = [&](const Segment& segment) {
    const uint64_t data = segment.data_nbytes + record.nbytes, index = segment.index_nbytes + index_nbytes;
    return segment.slots.size() < kMaxSlots && data < segment_nbytes(share) && index <= kMaxFramedNbytes &&
           segment.index_nbytes < segment_nbytes(share) && round_up(data) + round_up(index) <= usable;
  };
  write->entry.sequence = next_sequence();
  if (stopped || record.nbytes >> kNbytesBits || index_nbytes >= kMaxFrameNbytes ||
      round_up(record.nbytes) + round_up(index_nbytes) > usable) {
    erase(write->replaces, write->entry.sequence);
    return {};
  }
  if (!volume.open || !fits(*volume.open)) {
    close_segment(volume);
    volume.open = add_segment(volume, ++volume.last_number);
  }
  Segment& segment = *(write->segment = volume.open);
  const Location location = write->location = {segment.id, static_cast<uint32_t>(segment.slots.size())};
  segment.slots.push_back({owner, 0, 0, Slot::kWriting, record.nbytes, 0});
  ++segment.live;

  // The writer tells formats apart by their addresses.
  auto& described = volume.open_formats[record.format->id];
  const bool is_new = !described || !same(*described, *record.format);
  if (is_new) described = record.format;
  record.format = described;
  resize(segment, record.nbytes, is_new ? index_nbytes : entry_nbytes);
  make_room(volume);

  if (write_rate_ != 0) {
    rate_allows_at_ =
        std::max(rate_allows_at_, now() - kBurst) + static_cast<double>(write->cost()) / write_rate_;
  }
  volume.writes_nbytes += write->cost();
  volume.writes.push_back(write);
  writes_[key(location)] = std::move(write);
  if (volume.writes.size() == 1) volume.wake_writer.notify_one();
  return location;
}

std::shared_ptr<Segment> Ledger::add_segment(Volume& volume, uint64_t number) {
  const auto segment = std::make_shared<Segment>(volume, ++last_id_, number);
  segment->appended_before = volume.appended_nbytes;
  return volume.segments[segment->id] = segments_[segment->id] = segment;
}

void Ledger::resize(Segment& segment, int64_t more_data, int64_t more_index) {
  if (segment.dropped) return;
  const uint64_t before = segment.footprint();
  segment.data_nbytes += more_data;
  segment.index_nbytes += more_index;
  segment.volume.segments_nbytes += segment.footprint() - before;
  segment.volume.appended_nbytes += segment.footprint() - before;
}

void Ledger::close_segment(Volume& volume) {
  const auto segment = std::exchange(volume.open, nullptr);
  if (!segment) return;
  volume.open_formats.clear();
  segment->slots.shrink_to_fit();
  if (segment->live == 0) drop(segment);
}

void Ledger::make_room(Volume& volume) {
  while (used_nbytes(volume) > share && !volume.segments.empty()) drop(volume.segments.begin()->second);
}

bool Ledger::is_old(Location location) const {
  const auto segment = find(location);
  if (!segment || segment->dropped) return true;
  return segment->volume.appended_nbytes >= segment->appended_before + segment->footprint() + share / 2;
}

}  // namespace kvflow::store::disk
