// What becomes of each value, and the news of it.
#include "store/disk/ledger.h"

#include <algorithm>

namespace kvflow::store::disk {

void wait_until(std::condition_variable& condition, Lock& lock, Seconds deadline) {
  if (deadline == kNever) return condition.wait(lock);
  condition.wait_for(lock, std::chrono::duration<Seconds>(std::clamp(deadline - now(), 0.0, 3600.0)));
}

Ledger::Ledger(std::vector<std::unique_ptr<Folder>> folders, const Disk::Options& options)
    : capacity(options.capacity), share(capacity / folders.size()), write_rate_(options.write_rate) {
  for (auto& folder : folders) volumes.emplace_back(std::move(folder), share);
}

std::shared_ptr<Segment> Ledger::find(Location location) const {
  const auto found = segments_.find(location.segment);
  return found != segments_.end() && location.slot < found->second->slots.size() ? found->second : nullptr;
}

bool Ledger::is_live(Location location) const {
  const auto segment = find(location);
  return segment && !segment->dropped && segment->slots[location.slot].is_live();
}

void Ledger::read(Location location, Disk::Pieces destination) {
  // The event for a value that is lost already is on its way.
  if (stopped || !is_live(location)) return;
  const auto read = std::make_shared<Read>(find(location), location, std::move(destination));
  end_read(location);
  reads_[key(location)] = read;
  if (read->slot().state == Slot::kStored) begin_read(read);
}

void Ledger::begin_read(std::shared_ptr<Read> read) {
  if (read->slot().nbytes == 0) return loaded(std::move(read));
  Volume& volume = read->segment->volume;
  volume.reads.push_back(std::move(read));
  // Each reader wakes the next, which spares the caller a system call for every value.
  if (volume.reads.size() == 1) volume.wake_reader.notify_one();
}

void Ledger::end_read(Location location) {
  if (const auto found = reads_.extract(key(location))) found.mapped()->destination.end();
}

Location Ledger::release(Location location) {
  end_read(location);
  const auto found = writes_.find(key(location));
  if (found == writes_.end() || found->second->source.end()) return location;
  const Location before =
      is_live(found->second->replaces) ? std::exchange(found->second->replaces, {}) : Location{};
  erase(location, next_sequence());
  return before;
}

void Ledger::erase(Location location, uint64_t sequence) {
  while (const auto segment = find(location)) {
    end_read(location);
    retire(segment, location.slot, Slot::kGone, sequence);
    const auto found = writes_.extract(key(location));
    if (!found) return;
    // The caller has forgotten what this was to replace, so that must not outlast it.
    found.mapped()->source.end();
    location = std::exchange(found.mapped()->replaces, {});
  }
}

void Ledger::retire(const std::shared_ptr<Segment>& segment, uint32_t index, Slot::State state,
                    uint64_t sequence) {
  Slot& slot = segment->slots[index];
  const bool was_live = slot.is_live();
  slot.state = state;
  if (!was_live || segment->dropped) return;
  Volume& volume = segment->volume;
  if (slot.position != 0) {
    volume.erasures.emplace_back(segment, static_cast<uint32_t>(slot.position));
    volume.unsynced.first_erasure = std::min(volume.unsynced.first_erasure, sequence);
    sync_soon(volume);
  }
  if (--segment->live == 0 && segment != volume.open) drop(segment);
}

void Ledger::lose(const std::shared_ptr<Segment>& segment, uint32_t slot) {
  if (segment->dropped || !segment->slots[slot].is_live()) return;
  lost_.push_back({segment->id, slot});
  retire(segment, slot, Slot::kLost, next_sequence());
}

void Ledger::end_write(Volume& volume, bool stored) {
  const auto write = std::move(volume.writes.front());
  volume.writes.pop_front();
  volume.writes_nbytes -= write->cost();
  writes_.erase(key(write->location));
  Segment& segment = *write->segment;
  const uint64_t unused_index_nbytes = write->whole ? 0 : Frames::nbytes_of(write->entry.record);
  resize(segment, write->taken_nbytes - write->entry.record.nbytes, -unused_index_nbytes);
  Slot& slot = segment.slots[write->location.slot];
  if (!stored) {
    lose(write->segment, write->location.slot);
  } else if (slot.state == Slot::kWriting && !segment.dropped) {
    slot.state = Slot::kStored;
    if (const auto read = reads_.find(key(write->location)); read != reads_.end()) begin_read(read->second);
  }
  // With the write's own number, so that a sync of the write covers this too.
  erase(write->replaces, write->entry.sequence);
}

void Ledger::drop(std::shared_ptr<Segment> segment) {
  if (std::exchange(segment->dropped, true)) return;
  Volume& volume = segment->volume;
  if (segment == volume.open) close_segment(volume);
  volume.segments.erase(segment->id);
  volume.segments_nbytes -= segment->footprint();
  volume.doomed.push_back(segment->number);
  // The caller will forget these values, and so cannot erase them. Every later sync waits for the removal.
  volume.unsynced.first_erasure = std::min(volume.unsynced.first_erasure, next_sequence());
  sync_soon(volume);
  dropped_.push_back(std::move(segment));
}

void Ledger::drop_all(Volume& volume) {
  while (!volume.segments.empty()) drop(volume.segments.begin()->second);
}

void Ledger::warn(Volume& volume, const std::string& cause) {
  volume.failed_at = now();
  if (std::exchange(volume.warned, true)) return;
  warnings_.push_back("the disk folder '" + volume.folder->path() +
                      "' is failing, which costs misses: " + cause);
}

void Ledger::fail(Volume& volume, const std::string& cause) {
  ++write_errors;
  warn(volume, cause);
  if (volume.failed_at < volume.retry_at) return;
  volume.backoff = std::clamp(2 * volume.backoff, 0.1, 10.0);
  volume.retry_at = volume.failed_at + volume.backoff;
  volume.wake_writer.notify_one();
}

void Ledger::worked(Volume& volume) {
  constexpr Seconds kRecovered = 60;
  volume.backoff = 0;
  if (!volume.warned) return;
  // Counted from the first success, since a folder that nothing was written to has not been working.
  if (volume.working_since <= volume.failed_at) volume.working_since = now();
  volume.warned = now() < volume.working_since + kRecovered;
}

void Ledger::report_lost(Segment& segment, uint32_t index, Disk::News& news) {
  const Slot& slot = segment.slots[index];
  if (slot.state == Slot::kGone) return;
  news.events.push_back({Disk::Event::Kind::kLost, slot.owner, {segment.id, index}});
  erase({segment.id, index}, next_sequence());
}

Disk::News Ledger::take_news() {
  Disk::News news{{}, synced_, certain_, std::exchange(warnings_, {})};
  int steps = 4096;
  for (; steps > 0 && !loaded_.empty(); --steps, loaded_.pop_front()) {
    const Read& read = *loaded_.front();
    if (read.destination.has_ended()) continue;
    news.events.push_back({Disk::Event::Kind::kLoaded, read.slot().owner, read.location});
    end_read(read.location);
  }
  for (; steps > 0 && !lost_.empty(); --steps, lost_.pop_front()) {
    if (const auto segment = find(lost_.front())) report_lost(*segment, lost_.front().slot, news);
  }
  for (; steps > 0 && !dropped_.empty(); --steps) {
    Segment& segment = *dropped_.front();
    if (reported_slots_ < segment.slots.size()) report_lost(segment, reported_slots_++, news);
    if (reported_slots_ < segment.slots.size()) continue;
    segments_.erase(segment.id);
    dropped_.pop_front();
    reported_slots_ = 0;
  }
  if (std::exchange(signalled_, false)) news_fd.clear();
  return news;
}

void Ledger::stop() {
  stopped = true;
  for (const auto& [key, write] : writes_) write->source.end();
  for (const auto& [key, read] : std::exchange(reads_, {})) read->destination.end();
  for (Volume& volume : volumes) {
    volume.wake_writer.notify_all();
    volume.wake_reader.notify_all();
  }
}

void Ledger::signal() {
  if (!std::exchange(signalled_, true)) news_fd.signal();
}

void Ledger::settle() {
  end_syncs();
  const bool had_room = std::exchange(had_room_, has_room());
  if (had_room_ > had_room || !loaded_.empty() || !lost_.empty() || !dropped_.empty() || !warnings_.empty()) {
    signal();
  }
  for (Volume& volume : volumes) {
    // An idle writer keeps the time until there is room again.
    if (had_room_ < had_room) volume.wake_writer.notify_one();
    if (syncer_due(volume) >= volume.syncer_sleeps_until) continue;
    volume.syncer_sleeps_until = 0;
    volume.wake_syncer.notify_one();
  }
}

}  // namespace kvflow::store::disk
