#include "store/index.h"

#include <cmath>

namespace kvflow::store {
namespace {

// A pin's end is its rank among the pins, in tenths of a second, so that a batch's pins share one list.
constexpr double kPinTicksPerSecond = 10;
constexpr Seconds kMaxPin = 1e12;

// About what the allocator gives a node of a map, beside its contents.
constexpr uint64_t kMapNodeNbytes = 64;

uint64_t nbytes_of(const std::vector<Span>& spans) {
  return 2 * kMapNodeNbytes + sizeof(Span) * spans.size();
}
uint64_t nbytes_of(const Label& label) { return 2 * kMapNodeNbytes + label.text.size(); }

}  // namespace

Index::Index(uint64_t capacity)
    : capacity_(capacity / kGranule * kGranule), arena_(capacity_), credit_(capacity_) {}

Record Index::record(Id id) const {
  const Entry& entry = table_[id];
  return {entry.key, formats_[entry.format], entry.nbytes, static_cast<uint8_t>(entry.replicas),
          entry.labelled ? labels_.at(id).label : Label{}};
}

void Index::add_spans(Id id, std::vector<Span>& spans) const {
  const Entry& entry = table_[id];
  if (!entry.scattered) return spans.push_back({entry.granule * kGranule, entry.nbytes});
  const auto& extents = scattered_.at(id);
  spans.insert(spans.end(), extents.begin(), extents.end());
  spans.back().nbytes -= rounded(entry.nbytes) - entry.nbytes;
}

Id Index::find(const Key& key, uint64_t format, Entry::State state) const {
  Id found = 0;
  table_.each(key, [&](Id id) {
    if (table_[id].state == state && format_of(id).id == format) found = id;
  });
  return found;
}

Seconds Index::pin_left(Id id) const {
  return table_[id].pinned ? std::max(table_[id].rank / kPinTicksPerSecond - kvflow::now(), 0.0) : 0;
}

Id Index::add(const Record& record) {
  const Id id = table_.add(record.key);
  Entry& entry = table_[id];
  entry.format = formats_.use(record.format);
  entry.nbytes = record.nbytes;
  entry.replicas = record.replicas;
  entry.state = Entry::kWriting;
  return id;
}

Id Index::reserve(const Record& record, Tick rank) {
  if (record.nbytes > std::min(capacity_, Entry::kMaxNbytes) || !make_room(rounded(record.nbytes), rank))
    return 0;
  const Id id = add(record);
  allocate(id);
  table_[id].place = Entry::kInMemory;
  hold(id);
  credit_.prefetch(hash(id));
  return id;
}

void Index::publish(Id id, Label label) {
  table_[id].state = Entry::kStored;
  ++keys_;
  if (label.text.empty()) return;
  table_[id].labelled = true;
  side_nbytes_ += nbytes_of(label);
  newest_stamp_ = std::max(newest_stamp_, label.stamp);
  labels_[id].label = std::move(label);
}

void Index::commit(Id id, Label label, std::optional<Tick> rank) {
  Entry& entry = table_[id];
  publish(id, std::move(label));
  const uint64_t nbytes = rounded(entry.nbytes);
  entry.history = rank ? credit_.copied(*rank, nbytes) : credit_.stored(hash(id), nbytes, keys_in_memory_);
  entry.rank = rank.value_or(credit_.rank(entry.history));
  if (below) below->stored(id);
}

Id Index::recover(const Record& record, Disk::Location location) {
  const Id id = add(record);
  publish(id, record.label);
  table_[id].recovered = true;
  table_[id].location = location;
  return id;
}

bool Index::admit(Id id) {
  Entry& entry = table_[id];
  if (!make_room(rounded(entry.nbytes), kAnyRank)) return false;
  allocate(id);
  entry.place = Entry::kLoading;
  // A value may be held while it lies on the disk alone, and counts as held memory only from here.
  if (entry.holders > 0) held_nbytes_ += rounded(entry.nbytes);
  hold(id);
  credit_.loaded(rounded(entry.nbytes));
  return true;
}

void Index::end_admission(Id id, bool keeps_memory) {
  table_[id].place = Entry::kInMemory;
  if (!keeps_memory) {
    held_nbytes_ -= rounded(table_[id].nbytes);
    deallocate(id);
  }
  release(id);
}

bool Index::is_queued(const Entry& entry) const {
  return entry.state == Entry::kStored && entry.place == Entry::kInMemory && entry.holders == 0;
}

void Index::enqueue(Id id, bool lowest) {
  if (table_[id].pinned) return pins_.add(id);
  evictable_.add(id, lowest);
  evictable_nbytes_ += rounded(table_[id].nbytes);
}

void Index::dequeue(Id id) {
  if (table_[id].pinned) return pins_.erase(id);
  evictable_.erase(id);
  evictable_nbytes_ -= rounded(table_[id].nbytes);
}

void Index::hold(Id id) {
  Entry& entry = table_[id];
  if (is_queued(entry)) dequeue(id);
  if (entry.holders++ == 0 && entry.place != Entry::kOnDisk) held_nbytes_ += rounded(entry.nbytes);
}

void Index::release(Id id, bool lowest) {
  Entry& entry = table_[id];
  if (--entry.holders > 0) return;
  if (entry.place != Entry::kOnDisk) held_nbytes_ -= rounded(entry.nbytes);
  if (entry.state == Entry::kRemoved) return free(id);
  if (is_queued(entry)) enqueue(id, lowest);
}

void Index::use(Id id, bool asked_for) {
  Entry& entry = table_[id];
  credit_.used(entry.history, rounded(entry.nbytes), asked_for);
  set_rank(id, credit_.rank(entry.history));
  if (entry.labelled && asked_for) labels_[id].asked = kvflow::now();
  if (below) below->used(id);
}

void Index::pin(Id id, Seconds seconds) {
  if (!(seconds > 0)) return;
  Entry& entry = table_[id];
  const auto end =
      static_cast<Tick>(std::ceil((kvflow::now() + std::min(seconds, kMaxPin)) * kPinTicksPerSecond));
  entry.rank = entry.pinned ? std::max(entry.rank, end) : end;
  entry.pinned = true;
}

void Index::set_rank(Id id, Tick rank) {
  if (!table_[id].pinned) table_[id].rank = rank;
}

bool Index::end_a_pin() {
  const Id id = pins_.front();
  if (!id || pin_left(id) > 0) return false;
  hold(id);
  table_[id].pinned = false;
  set_rank(id, credit_.rank(table_[id].history));
  release(id);
  return true;
}

bool Index::make_room(uint64_t nbytes, Tick rank) {
  // Pins that have run out are ended a few at a time, faster than puts can add them, and as room is needed.
  for (int i = 0; i < 8 && end_a_pin(); ++i) continue;
  while (arena_.free_nbytes() + evictable_nbytes_ < nbytes) {
    if (!end_a_pin()) return false;
  }
  while (arena_.free_nbytes() < nbytes) {
    if (table_[evictable_.front()].rank >= rank) return false;
    evict(evictable_.front());
  }
  return true;
}

void Index::evict(Id id) {
  ++evictions_;
  // A batch evicts many in a row, and each would wait for memory twice.
  if (const Id next = table_[id].higher) table_.prefetch(table_[next].key), credit_.prefetch(hash(next));
  if (!below || !below->keeps(id)) return forget(id);
  dequeue(id);
  deallocate(id);
}

void Index::forget(Id id) {
  credit_.evicted(hash(id), table_[id].history);
  remove(id);
}

void Index::remove(Id id) {
  Entry& entry = table_[id];
  hold(id);
  table_.unlist(id);
  keys_ -= entry.state == Entry::kStored;
  entry.state = Entry::kRemoved;
  if (entry.labelled) side_nbytes_ -= nbytes_of(labels_.extract(id).mapped().label);
  entry.labelled = false;
  if (below) below->removed(id);
  release(id);
}

void Index::allocate(Id id) {
  Entry& entry = table_[id];
  ++keys_in_memory_;
  uint64_t left = rounded(entry.nbytes);
  const Span first = arena_.take(left);
  entry.granule = first.offset / kGranule;
  entry.scattered = first.nbytes < left;
  if (!entry.scattered) return;
  auto& extents = scattered_[id] = {first};
  while ((left -= extents.back().nbytes) > 0) extents.push_back(arena_.take(left));
  side_nbytes_ += nbytes_of(extents);
}

void Index::deallocate(Id id) {
  Entry& entry = table_[id];
  --keys_in_memory_;
  entry.place = Entry::kOnDisk;
  if (!entry.scattered) return arena_.free({entry.granule * kGranule, rounded(entry.nbytes)});
  const auto extents = std::move(scattered_.extract(id).mapped());
  side_nbytes_ -= nbytes_of(extents);
  for (const Span& extent : extents) arena_.free(extent);
}

void Index::free(Id id) {
  if (table_[id].place != Entry::kOnDisk) deallocate(id);
  formats_.release(table_[id].format);
  table_.free(id);
}

std::map<std::string, uint64_t> Index::stats() const {
  return {{"keys", keys_},
          {"used_nbytes", capacity_ - arena_.free_nbytes()},
          {"capacity_nbytes", capacity_},
          {"evictions", evictions_},
          {"index_nbytes",
           table_.nbytes() + credit_.nbytes() + side_nbytes_ + 2 * kMapNodeNbytes * arena_.free_extents()}};
}

}  // namespace kvflow::store
