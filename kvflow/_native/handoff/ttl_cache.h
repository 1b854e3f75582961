// Values by key, dropped when they are too old or too many.
#pragma once

#include <list>
#include <memory_resource>
#include <string>
#include <unordered_map>

#include "core/clock.h"

namespace kvflow {

template <class Value>
class TtlCache {
 public:
  static constexpr Seconds kMaxAge = 600;
  static constexpr size_t kMaxEntries = 65536;

  // For what a value allocates. Scattered among malloc's short-lived blocks, entries would fragment the heap.
  std::pmr::memory_resource* memory() { return &pool_; }

  Value* find(const std::string& key) {
    forget_old();
    const auto found = index_.find(key);
    return found == index_.end() ? nullptr : &found->second->value;
  }

  // Resets the key's age. `first` is the value of a new key.
  Value& touch(const std::string& key, Value first = {}) {
    forget_old();
    auto found = index_.find(key);
    if (found == index_.end()) {
      const auto entry =
          entries_.insert(entries_.end(), Entry{std::pmr::string(key, &pool_), 0, std::move(first)});
      found = index_.emplace(entry->key, entry).first;
    }
    entries_.splice(entries_.end(), entries_, found->second);
    found->second->time = now();
    return found->second->value;
  }

  void forget(std::string_view key) {
    if (const auto found = index_.extract(key)) entries_.erase(found.mapped());
  }

 private:
  struct Entry {
    std::pmr::string key;
    Seconds time;
    Value value;
  };

  void forget_old() {
    while (!entries_.empty() && (entries_.size() > kMaxEntries || entries_.front().time < now() - kMaxAge)) {
      forget(entries_.front().key);
    }
  }

  // Chunks of at most 4,096 blocks, so that no allocation is large.
  std::pmr::unsynchronized_pool_resource pool_{{4096, 256}};
  std::pmr::list<Entry> entries_{&pool_};  // Oldest first.
  std::pmr::unordered_map<std::string_view, typename std::pmr::list<Entry>::iterator> index_{&pool_};
};

}  // namespace kvflow
