// Values by key, forgotten when they are old or many.
#pragma once

#include <list>
#include <string>
#include <unordered_map>

#include "core/clock.h"

namespace kvflow {

template <class Value>
class Remembered {
 public:
  static constexpr Seconds kLongest = 600;
  static constexpr size_t kMost = 65536;

  Value* find(const std::string& key) {
    forget_old();
    const auto found = index_.find(key);
    return found == index_.end() ? nullptr : &found->second->value;
  }

  // Starts the key's time anew.
  Value& touch(const std::string& key) {
    forget_old();
    auto found = index_.find(key);
    if (found == index_.end()) {
      const auto entry = entries_.insert(entries_.end(), Entry{key, 0, {}});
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
    std::string key;
    Seconds time;
    Value value;
  };

  void forget_old() {
    while (!entries_.empty() && (entries_.size() > kMost || entries_.front().time < now() - kLongest)) {
      forget(entries_.front().key);
    }
  }

  std::list<Entry> entries_;  // Oldest first.
  std::unordered_map<std::string_view, typename std::list<Entry>::iterator> index_;
};

}  // namespace kvflow
