// The formats of a node's values. Each is kept once, under a small number, for as long as a value has it.
#pragma once

#include <unordered_map>
#include <vector>

#include "store/record.h"

namespace kvflow::store {

class Formats {
 public:
  const std::shared_ptr<const Format>& operator[](uint32_t number) const { return slots_[number].format; }

  // Null if no value has it.
  const Format* find(uint64_t id) const {
    const auto found = numbers_.find(id);
    return found == numbers_.end() ? nullptr : slots_[found->second].format.get();
  }

  // Counts one more value, and gives the format's number.
  uint32_t use(const std::shared_ptr<const Format>& format) {
    auto found = numbers_.find(format->id);
    if (found == numbers_.end()) {
      if (unused_.empty()) unused_.push_back(slots_.size()), slots_.emplace_back();
      found = numbers_.emplace(format->id, unused_.back()).first;
      slots_[unused_.back()].format = format;
      unused_.pop_back();
    }
    ++slots_[found->second].values;
    return found->second;
  }

  void release(uint32_t number) {
    Slot& slot = slots_[number];
    if (--slot.values > 0) return;
    numbers_.erase(slot.format->id);
    slot.format = nullptr;
    unused_.push_back(number);
  }

 private:
  struct Slot {
    std::shared_ptr<const Format> format;
    uint64_t values = 0;
  };

  std::vector<Slot> slots_;
  std::vector<uint32_t> unused_;
  std::unordered_map<uint64_t, uint32_t> numbers_;
};

}  // namespace kvflow::store
