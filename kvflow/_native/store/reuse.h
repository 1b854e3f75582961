// At what ages values are used again, and from that, which credits would earn the most hits.
#pragma once

#include <array>
#include <cstdint>

namespace kvflow::store {

// Values are grouped by how often they have come back: never, once, or more.
constexpr int kGroups = 3;
// Ages and credits here are in epochs, which are counted in bytes stored.
constexpr int kEpochsPerCapacity = 32;

class Reuse {
 public:
  using Credits = std::array<int, kGroups>;

  explicit Reuse(uint64_t capacity) : capacity_(capacity) {}

  // A value is idle from one use to the next, even if it is evicted or removed in between.
  void begin_idle(int group, uint64_t nbytes) { groups_[group].idle[0] += nbytes; }
  void end_idle(int group, uint64_t age, uint64_t nbytes);
  void next_epoch();

  // The share of the values of this age that plain LRU would have evicted by now.
  double lru_misses(uint64_t age) const;
  // All zero, which is LRU, unless others are clearly better.
  Credits best_credits() const;

 private:
  static constexpr int kAges = 8 * kEpochsPerCapacity;

  // Bytes by age. `idle` is the present, and the other two are decaying sums over past epochs.
  struct Group {
    std::array<uint64_t, kAges> idle{}, stayed_idle{}, reused{};
  };
  class Forecast;

  const double capacity_;
  std::array<Group, kGroups> groups_;
  double epochs_ = 0;  // Decays like the sums.
  double lru_age_ = kAges;
};

}  // namespace kvflow::store
