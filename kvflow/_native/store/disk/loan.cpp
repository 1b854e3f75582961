#include "store/disk/loan.h"

#include <algorithm>
#include <cstring>

#include "core/status.h"
#include "store/disk/crc32c.h"

namespace kvflow::store::disk {

Loan::Loan(Disk::Pieces pieces, uint64_t nbytes) : pieces_(std::move(pieces)), uncopied_nbytes_(nbytes) {
  uint64_t total = 0;
  ends_.reserve(pieces_.size());
  for (const iovec& piece : pieces_) ends_.push_back(total += piece.iov_len);
  if (total < nbytes) throw Failure(Code::kInvalid, "the memory is smaller than the value");
}

bool Loan::copy(Direction direction, uint64_t offset, char* buffer, size_t nbytes, uint32_t& crc) {
  // The checksum finds this much still in the cache.
  constexpr size_t kStepNbytes = 128 << 10;
  size_t index = std::upper_bound(ends_.begin(), ends_.end(), offset) - ends_.begin();
  while (nbytes > 0) {
    const size_t step = std::min(nbytes, kStepNbytes);
    {
      std::lock_guard lock(mutex_);
      if (ended_) return false;
      for (size_t done = 0; done < step;) {
        while (ends_[index] == offset) ++index;
        const uint64_t left = ends_[index] - offset;
        char* const theirs = static_cast<char*>(pieces_[index].iov_base) + (pieces_[index].iov_len - left);
        const size_t count = std::min<uint64_t>(left, step - done);
        if (direction == Direction::kToCaller) {
          std::memcpy(theirs, buffer + done, count);
        } else {
          std::memcpy(buffer + done, theirs, count);
        }
        done += count;
        offset += count;
      }
      uncopied_nbytes_ -= step;
    }
    crc = crc32c({buffer, step}, crc);
    buffer += step;
    nbytes -= step;
  }
  return true;
}

bool Loan::end() {
  // Set first, since the mutex is not fair and a copy would take it again and again.
  ended_ = true;
  std::lock_guard lock(mutex_);
  return uncopied_nbytes_ == 0;
}

}  // namespace kvflow::store::disk
