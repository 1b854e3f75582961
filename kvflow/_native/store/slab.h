// An array that grows without moving, so that no insertion pauses for a copy. New items are all zeros.
#pragma once

#include <sys/mman.h>

#include <cstdint>
#include <new>

namespace kvflow::store {

template <class T>
class Slab {
 public:
  Slab() = default;
  Slab(const Slab&) = delete;
  ~Slab() {
    for (int chunk = 0; chunk < chunk_count_; ++chunk) munmap(chunks_[chunk], nbytes_of(chunk));
  }

  uint32_t size() const { return size_; }

  T& operator[](uint32_t index) const {
    const uint64_t at = index + kFirstSize;
    const int chunk = 63 - __builtin_clzll(at) - kFirstBits;
    return chunks_[chunk][at - (kFirstSize << chunk)];
  }

  // Gives the new item's index.
  uint32_t add() {
    if (size_ == UINT32_MAX) throw std::bad_alloc();
    if (size_ + kFirstSize == kFirstSize << chunk_count_) {
      // Each chunk is twice the last, and its pages are committed only as they are used.
      void* chunk = mmap(nullptr, nbytes_of(chunk_count_), PROT_READ | PROT_WRITE,
                         MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
      if (chunk == MAP_FAILED) throw std::bad_alloc();
      madvise(chunk, nbytes_of(chunk_count_), MADV_HUGEPAGE);
      chunks_[chunk_count_++] = static_cast<T*>(chunk);
    }
    return size_++;
  }

 private:
  static constexpr int kFirstBits = 10;
  static constexpr uint64_t kFirstSize = 1 << kFirstBits;

  static size_t nbytes_of(int chunk) { return sizeof(T) * (kFirstSize << chunk); }

  T* chunks_[33 - kFirstBits] = {};
  int chunk_count_ = 0;
  uint32_t size_ = 0;
};

}  // namespace kvflow::store
