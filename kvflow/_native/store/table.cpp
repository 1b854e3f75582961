#include "store/table.h"

#include <utility>

namespace kvflow::store {

static_assert(sizeof(Entry) == 72, "docs/store.md states what a key costs");

Table::Table() {
  entries_.add();
  buckets_.add();
}

void Table::prefetch(const std::vector<Key>& keys) const {
  constexpr size_t kDepth = 3;  // Few chains are longer.
  std::vector<Id> ids(keys.size());
  for (const Key& key : keys) prefetch(key);
  for (size_t depth = 0; depth < kDepth; ++depth) {
    for (size_t i = 0; i < keys.size(); ++i) {
      ids[i] = depth == 0 ? bucket(keys[i]) : entries_[ids[i]].next;
      __builtin_prefetch(&entries_[ids[i]]);
      __builtin_prefetch(&entries_[ids[i]].location);
    }
  }
}

Id Table::add(const Key& key) {
  // With two buckets for each key, most look-ups meet no other key.
  while (buckets_.size() < 2 * listed_) split();
  const Id id = first_free_ ? std::exchange(first_free_, entries_[first_free_].next) : entries_.add();
  Entry fresh{};
  fresh.key = key;
  fresh.queued = entries_[id].queued;
  entries_[id] = fresh;
  list(id);
  ++listed_;
  return id;
}

void Table::list(Id id) { entries_[id].next = std::exchange(bucket(entries_[id].key), id); }

void Table::split() {
  Id id = std::exchange(buckets_[buckets_.add() - round_], 0);
  if (buckets_.size() == 2 * round_) round_ *= 2;
  while (id) list(std::exchange(id, entries_[id].next));
}

void Table::unlist(Id id) {
  Id* link = &bucket(entries_[id].key);
  while (*link != id) link = &entries_[*link].next;
  *link = entries_[id].next;
  --listed_;
}

void Table::free(Id id) {
  entries_[id].state = Entry::kFree;
  entries_[id].next = std::exchange(first_free_, id);
}

}  // namespace kvflow::store
