// A caller's memory, which it can take back at any moment.
#pragma once

#include <atomic>
#include <mutex>

#include "store/disk/disk.h"

namespace kvflow::store::disk {

class Loan {
 public:
  enum class Direction : uint8_t { kFromCaller, kToCaller };

  // Throws if the pieces hold fewer than `nbytes`.
  Loan(Disk::Pieces pieces, uint64_t nbytes);

  // Copies between `buffer` and the value from `offset` on, and extends `crc` over the buffer. Gives false if
  // the loan ended first.
  bool copy(Direction direction, uint64_t offset, char* buffer, size_t nbytes, uint32_t& crc);
  // Waits for at most one step of a copy. Says whether every byte had been copied.
  bool end();
  bool has_ended() const { return ended_; }

 private:
  const Disk::Pieces pieces_;
  std::vector<uint64_t> ends_;
  std::atomic<bool> ended_{false};
  std::mutex mutex_;
  uint64_t uncopied_nbytes_;
};

}  // namespace kvflow::store::disk
