#include "store/tier.h"

namespace kvflow::store {
namespace {

// Enough to keep a disk busy while clients copy what was loaded before.
constexpr uint64_t kMaxLoadingNbytes = 64 << 20;
// For each call of `advance`, so that a long queue of small values does not keep the lock.
constexpr int kMaxWrites = 4096;

}  // namespace

Tier::Tier(Index& index, const Disk::Options& options)
    : index_(index), max_rewritable_nbytes_(options.capacity / 4) {
  disk_.emplace(options,
                [this](const Record& record, Disk::Location location) { return found(record, location); });
  index_.below = this;
  advance();
}

Disk::Owner Tier::found(const Record& record, Disk::Location location) {
  if (const Id older = index_.find(record.key, record.format->id)) {
    erased_.push_back(index_[older].location);
    index_.remove(older);
  }
  return index_.recover(record, location);
}

Disk::Pieces Tier::pieces_of(Id id) const {
  std::vector<Span> spans;
  index_.add_spans(id, spans);
  Disk::Pieces pieces;
  for (const Span& span : spans) pieces.push_back({memory + span.offset, span.nbytes});
  return pieces;
}

void Tier::enqueue(Id id) {
  Entry& entry = index_[id];
  entry.unwritten = true;
  unwritten_nbytes_ += rounded(entry.nbytes);
  if (!entry.queued) queue_.push_back(id);
  entry.queued = true;
}

void Tier::dequeue(Id id) {
  Entry& entry = index_[id];
  if (entry.unwritten) unwritten_nbytes_ -= rounded(entry.nbytes);
  entry.unwritten = false;
}

void Tier::stored(Id id) {
  rewritable_nbytes_ = std::min(rewritable_nbytes_ + rounded(index_[id].nbytes), max_rewritable_nbytes_);
  enqueue(id);
}

void Tier::used(Id id) {
  const Entry& entry = index_[id];
  // The disk is asked last, since that takes its lock.
  if (may_rewrite(entry) && (!entry.location || disk_->is_old(entry.location))) rewrite(id);
}

bool Tier::may_rewrite(const Entry& entry) const {
  return entry.place == Entry::kInMemory && !entry.unwritten && rounded(entry.nbytes) <= rewritable_nbytes_;
}

void Tier::rewrite(Id id) {
  rewritable_nbytes_ -= rounded(index_[id].nbytes);
  enqueue(id);
}

bool Tier::keeps(Id id) {
  Entry& entry = index_[id];
  dequeue(id);
  if (entry.location) entry.location = disk_->release(entry.location);
  if (entry.location) return true;
  skipped_nbytes_ += entry.nbytes;
  return false;
}

void Tier::removed(Id id) {
  Entry& entry = index_[id];
  dequeue(id);
  if (entry.location) erased_.push_back(disk_->release(std::exchange(entry.location, {})));
  if (entry.place == Entry::kLoading) end_load(id);
}

bool Tier::may_load() const { return loading_nbytes_ <= std::min(kMaxLoadingNbytes, index_.capacity() / 4); }

bool Tier::load(Id id) {
  if (!index_.admit(id)) return false;
  loading_.insert(id);
  loading_nbytes_ += rounded(index_[id].nbytes);
  disk_->read(index_[id].location, pieces_of(id));
  return true;
}

void Tier::end_load(Id id, bool keeps_memory) {
  loading_.erase(id);
  loading_nbytes_ -= rounded(index_[id].nbytes);
  index_.end_admission(id, keeps_memory);
}

void Tier::abandon_loads() {
  for (const Id id : decltype(loading_)(loading_)) {
    if (index_[id].holders > 1 || index_[id].pinned) continue;
    disk_->release(index_[id].location);
    end_load(id, false);
  }
}

bool Tier::advance() {
  if (!erased_.empty()) disk_->erase(std::exchange(erased_, {}));
  for (int writes = 0; !queue_.empty() && disk_->has_room(); queue_.pop_front()) {
    if (++writes > kMaxWrites) return true;
    const Id id = queue_.front();
    Entry& entry = index_[id];
    entry.queued = false;
    if (!entry.unwritten) continue;
    dequeue(id);
    // An earlier write may still be reading the same memory, and nothing would stop it after this one.
    const Disk::Location before = entry.location ? disk_->release(entry.location) : Disk::Location{};
    entry.location = disk_->write(index_.record(id), pieces_of(id), id, before);
  }
  return false;
}

Disk::News Tier::take_news() {
  Disk::News news = disk_->take_news();
  for (const auto& [kind, id, location] : news.events) {
    Entry& entry = index_[id];
    if (!(entry.location == location)) continue;
    if (kind == Disk::Event::Kind::kLoaded) {
      if (entry.place == Entry::kLoading) end_load(id);
    } else if (entry.place == Entry::kInMemory) {
      entry.location = {};
      if (entry.pinned && may_rewrite(entry)) rewrite(id);
    } else {
      index_.forget(id);
    }
  }
  return news;
}

std::map<std::string, uint64_t> Tier::stats() const {
  std::map<std::string, uint64_t> stats{{"disk_unwritten_nbytes", unwritten_nbytes_},
                                        {"disk_skipped_nbytes", skipped_nbytes_}};
  for (const auto& [name, value] : disk_->stats()) stats["disk_" + name] = value;
  return stats;
}

}  // namespace kvflow::store
