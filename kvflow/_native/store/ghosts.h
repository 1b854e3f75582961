// The keys that were evicted last, each with 16 bits that its owner wants back if it is put again.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <memory>
#include <optional>

namespace kvflow::store {

// A bucket is a cache line of fingerprints, newest first. The table grows a bucket at a time, by linear
// hashing, so it never pauses. About one unknown key in 4,000 is mistaken for a ghost.
class Ghosts {
 public:
  Ghosts() { segments_[0].reset(new Bucket[1]()); }

  // Takes one step toward four ghosts for each of `keys`. It never shrinks.
  void grow(size_t keys) {
    if (4 * keys < kWays * (buckets_ + 1)) return;
    const size_t added = ++buckets_, half = size_t{1} << log2(added - 1);
    // Not zeroed, so the kernel supplies its pages one by one.
    if (!segments_[log2(added)]) segments_[log2(added)].reset(new Bucket[added]);
    // A fingerprint does not say which half it belongs in. The strays age out like any other ghost.
    at(added) = at(added - half);
  }

  void prefetch(uint64_t key) { __builtin_prefetch(&slots_of(key)); }

  void add(uint64_t key, uint16_t note) {
    auto& slots = slots_of(key);
    std::copy_backward(slots.begin(), slots.end() - 1, slots.end());
    slots[0] = {fingerprint(key), note};
  }

  std::optional<uint16_t> take(uint64_t key) {
    auto& slots = slots_of(key);
    for (auto slot = slots.begin(); slot != slots.end(); ++slot) {
      if (slot->fingerprint != fingerprint(key)) continue;
      const uint16_t note = slot->note;
      *std::copy(slot + 1, slots.end(), slot) = {};
      return note;
    }
    return std::nullopt;
  }

  size_t nbytes() const { return buckets_ * sizeof(Bucket); }

 private:
  static constexpr size_t kWays = 16;

  struct Ghost {
    uint16_t fingerprint, note;
  };
  struct alignas(64) Bucket {
    std::array<Ghost, kWays> slots;
  };

  static int log2(size_t number) { return 63 - __builtin_clzll(number); }
  // Zero marks an empty slot.
  static uint16_t fingerprint(uint64_t key) { return std::max<uint16_t>(key >> 48, 1); }

  // Buckets are numbered from 1, and segment n holds 2^n of them.
  Bucket& at(size_t number) { return segments_[log2(number)][number - (size_t{1} << log2(number))]; }

  std::array<Ghost, kWays>& slots_of(uint64_t key) {
    const size_t half = size_t{1} << log2(buckets_), index = key & (2 * half - 1);
    return at(1 + (index < buckets_ ? index : index - half)).slots;
  }

  std::unique_ptr<Bucket[]> segments_[48];
  size_t buckets_ = 1;
};

}  // namespace kvflow::store
