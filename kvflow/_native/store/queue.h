// Entries in order of rank, and within a rank in the order that they were added.
#pragma once

#include <map>

#include "store/table.h"

namespace kvflow::store {

class Queue {
 public:
  explicit Queue(Table& table) : table_(table) {}

  // The lowest, or 0.
  Id front() const { return lists_.empty() ? 0 : lists_.begin()->second.lowest; }

  // As the highest of its rank, or the lowest.
  void add(Id id, bool lowest = false) {
    Entry& entry = table_[id];
    List& list = lists_[entry.rank];
    entry.lower = lowest ? 0 : list.highest;
    entry.higher = lowest ? list.lowest : 0;
    (entry.lower ? table_[entry.lower].higher : list.lowest) = id;
    (entry.higher ? table_[entry.higher].lower : list.highest) = id;
  }

  void erase(Id id) {
    const Entry& entry = table_[id];
    if (!entry.lower && !entry.higher) return void(lists_.erase(entry.rank));
    (entry.lower ? table_[entry.lower].higher : lists_[entry.rank].lowest) = entry.higher;
    (entry.higher ? table_[entry.higher].lower : lists_[entry.rank].highest) = entry.lower;
  }

 private:
  struct List {
    Id lowest = 0, highest = 0;
  };

  Table& table_;
  std::map<Tick, List> lists_;
};

}  // namespace kvflow::store
