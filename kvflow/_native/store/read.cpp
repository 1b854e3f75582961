#include "store/read.h"

namespace kvflow::store {
namespace {

// In place of a size. Mirrors store/wire.py.
constexpr int64_t kMissing = -1, kLater = -2;

// A client is not woken for less than this, if more is being loaded.
constexpr uint64_t kMinReadyNbytes = 8 << 20;

}  // namespace

bool Read::step(bool overdue) {
  if (node_->state.paused || (!overdue && awaits_a_load())) return false;
  const bool first = held_.empty();
  release_all();
  const std::vector<Id> ids = find_all();
  const bool more_to_come = start_loads(ids);
  uint64_t ready = 0, soon = 0;
  for (const Id id : held_) ready += index_[id].place == Entry::kInMemory ? rounded(index_[id].nbytes) : 0;
  if (more_to_come && !overdue && (ready == 0 || (first && ready < kMinReadyNbytes))) {
    for (const Id id : held_) {
      if (index_[id].place != Entry::kLoading || soon >= kMinReadyNbytes) continue;
      soon += rounded(index_[id].nbytes);
      awaited_.push_back(id);
    }
    if (!awaited_.empty() || ready == 0) return wait_at_most(wait_), false;
  }
  gave_up_ = more_to_come && ready == 0 && node_->storage->tier->is_loading();
  // A client that got nothing in all that time is not asked to come back.
  answer(ids, more_to_come && ready > 0);
  return true;
}

void Read::finish() {
  release_all();
  if (gave_up_) node_->disk_was_slow();
}

bool Read::awaits_a_load() {
  while (!awaited_.empty() && index_[awaited_.back()].place != Entry::kLoading) awaited_.pop_back();
  return !awaited_.empty();
}

std::vector<Id> Read::find_all() {
  awaited_.clear();
  index_.table().prefetch(keys_);
  std::vector<Id> ids;
  for (const Key& key : keys_) {
    Id id = index_.find(key, format_);
    // It has been put again since it was listed for copying, and may be another value now.
    if (id && exporting_ && !index_[id].copied) id = 0;
    if (id) hold(id);
    ids.push_back(id);
  }
  return ids;
}

bool Read::start_loads(const std::vector<Id>& ids) {
  bool coming = false;
  for (const Id id : ids) {
    const Entry& entry = index_[id];
    if (!id || entry.place == Entry::kInMemory || entry.nbytes > index_.capacity()) continue;
    auto& tier = *node_->storage->tier;
    // With no room, there will be some once the values that are held now have been let go.
    coming |= entry.place == Entry::kLoading || !tier.may_load() || tier.load(id) || index_.held_nbytes() > 0;
  }
  return coming;
}

void Read::answer(const std::vector<Id>& ids, bool more_to_come) {
  std::vector<int64_t> sizes;
  std::vector<uint32_t> counts;
  std::vector<uint8_t> replicas;
  std::vector<Span> spans;
  for (const Id id : ids) {
    const bool ready = id && index_[id].place == Entry::kInMemory;
    const size_t before = spans.size();
    if (ready) index_.add_spans(id, spans);
    if (ready && !exporting_) index_.use(id, true);
    sizes.push_back(ready ? static_cast<int64_t>(index_[id].nbytes) : id && more_to_come ? kLater : kMissing);
    counts.push_back(spans.size() - before);
    replicas.push_back(ready ? index_[id].replicas : 0);
    if (!exporting_ && sizes.back() != kLater) ++(ready ? node_->read.hits : node_->read.misses);
  }
  Buffer out;
  out.put_array(sizes).put_array(counts).put_array(spans).put_array(replicas);
  lend(spans.empty() ? kPrivate : kRead, ttl_, out);
}

}  // namespace kvflow::store
