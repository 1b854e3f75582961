// A table that peers on this host read to learn whether a grant is still held, without asking.
#pragma once

#include <atomic>

#include "core/segment.h"

namespace kvflow {

// A slot holds its grant's id while the grant is held. Slot 0 holds a word unique to this table.
class GrantTable {
 public:
  using Slot = std::atomic<uint64_t>;
  static constexpr uint32_t kSlots = 1 << 20;

  GrantTable() : segment_(kSlots * sizeof(Slot)) { slot(0) = name().id; }

  SegmentName name() const { return segment_.name(); }

  uint32_t open(uint64_t grant) {
    if (free_.empty()) {
      if (used_ == kSlots) {
        throw Failure(Code::kCapacity, "an engine holds at most 1,048,575 registrations and hand-offs");
      }
      free_.push_back(used_++);
    }
    const uint32_t index = free_.back();
    free_.pop_back();
    slot(index) = grant;
    return index;
  }

  void close(uint32_t index) {
    slot(index) = 0;
    // A reader that sees a later write to the memory must see this one too.
    std::atomic_thread_fence(std::memory_order_seq_cst);
    free_.push_back(index);
  }

  // Whether the owner of `table` held the grant during every read made before this call.
  static bool still_held(const Mapping& table, const MemoryDescriptor& descriptor) {
    std::atomic_thread_fence(std::memory_order_seq_cst);
    return descriptor.slot < table.nbytes() / sizeof(Slot) &&
           reinterpret_cast<const Slot*>(table.data())[descriptor.slot] == descriptor.grant;
  }

 private:
  Slot& slot(uint32_t index) { return reinterpret_cast<Slot*>(segment_.data())[index]; }

  Segment segment_;
  uint32_t used_ = 1;
  std::vector<uint32_t> free_;
};

}  // namespace kvflow
