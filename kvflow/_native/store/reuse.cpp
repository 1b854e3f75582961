#include "store/reuse.h"

#include <algorithm>
#include <optional>

namespace kvflow::store {
namespace {

// Evidence fades by a factor of e in this many epochs.
constexpr uint64_t kDecayEpochs = 8 * kEpochsPerCapacity;
constexpr int kCandidates[] = {0, 4, 8, 16, 24, 32, 48, 64, 80, 112, 160, 224};
// What makes a gain clear. Hits that are given up weigh more than hits that are hoped for, and each capacity
// of credit must earn this many bytes of hits for a byte stored.
constexpr double kLossWeight = 1.25, kMinGain = 0.001;

void decay(uint64_t& sum) { sum -= (sum + kDecayEpochs - 1) / kDecayEpochs; }

}  // namespace

// The steady state that the recent traffic leads to. For each group and age of eviction, it has the room that
// the group takes, in capacities, and its hits, in bytes for a byte stored.
class Reuse::Forecast {
 public:
  using Hits = std::array<double, kGroups>;

  explicit Forecast(const Reuse& reuse) {
    for (int group = 0; group < kGroups; ++group) {
      const Group& seen = reuse.groups_[group];
      // Uses within one epoch are hits under any policy, so they are left out.
      double idle = room_[group][1] = seen.stayed_idle[0] / reuse.epochs_ / reuse.capacity_;
      for (int age = 1; age < kAges; ++age) {
        // A rate among the values that reached this age, so a young node does not underrate old ages.
        const double reused = idle * seen.reused[age] / (seen.reused[age] + seen.stayed_idle[age] + 1.0);
        idle -= reused;
        room_[group][age + 1] = room_[group][age] + idle;
        hits_[group][age + 1] = hits_[group][age] + reused * kEpochsPerCapacity;
      }
    }
  }

  // None if the credits leave no room for new keys, which could then never come back.
  std::optional<Hits> hits(const Credits& credits) const {
    const auto at = [&](const Table& table, int group, int age) {
      return table[group][std::min(age + credits[group], kAges)];
    };
    const auto room = [&](int age) { return at(room_, 0, age) + at(room_, 1, age) + at(room_, 2, age); };
    int fits = 1, over = kAges;
    if (room(fits) > 1) return std::nullopt;
    while (over - fits > 1) {
      const int middle = (fits + over) / 2;
      (room(middle) <= 1 ? fits : over) = middle;
    }
    const double part = room(over) > 1 ? (1 - room(fits)) / (room(over) - room(fits)) : 1;
    Hits hits;
    for (int group = 0; group < kGroups; ++group)
      hits[group] = (1 - part) * at(hits_, group, fits) + part * at(hits_, group, over);
    return hits;
  }

 private:
  using Table = double[kGroups][kAges + 1];
  Table room_{}, hits_{};
};

void Reuse::end_idle(int group, uint64_t age, uint64_t nbytes) {
  if (age >= kAges) return;
  uint64_t& idle = groups_[group].idle[age];
  // A key may come back with another size, or be mistaken for a ghost.
  idle -= std::min(idle, nbytes);
  groups_[group].reused[age] += nbytes;
}

void Reuse::next_epoch() {
  epochs_ += 1 - epochs_ / kDecayEpochs;
  for (Group& group : groups_) {
    for (int age = 0; age < kAges; ++age) {
      decay(group.reused[age]);
      decay(group.stayed_idle[age]);
      group.stayed_idle[age] += group.idle[age];
    }
    std::copy_backward(group.idle.begin(), group.idle.end() - 1, group.idle.end());
    group.idle[0] = 0;
  }
  // LRU would hold the youngest bytes that fit. On average, the epoch that begins takes half an epoch's room.
  double room = capacity_;
  lru_age_ = kAges;
  for (int age = 1; age < kAges && room >= 0; ++age) {
    const double idle = groups_[0].idle[age] + groups_[1].idle[age] + groups_[2].idle[age];
    if (idle > room) lru_age_ = age + room / idle - 0.5;
    room -= idle;
  }
}

double Reuse::lru_misses(uint64_t age) const { return std::clamp(age + 1.0 - lru_age_, 0.0, 1.0); }

Reuse::Credits Reuse::best_credits() const {
  if (epochs_ == 0) return {};
  const Forecast forecast(*this);
  const auto lru = forecast.hits({});
  Credits best{};
  double best_gain = 0;
  for (const int once : kCandidates) {
    // A prompt's head comes back at least as often as its tail, and must not be evicted before it.
    for (const int more : kCandidates) {
      const auto hits = lru && more >= once ? forecast.hits({0, once, more}) : std::nullopt;
      if (!hits) continue;
      double gain = -kMinGain * more / kEpochsPerCapacity;
      for (int group = 0; group < kGroups; ++group) {
        const double change = (*hits)[group] - (*lru)[group];
        gain += change < 0 ? kLossWeight * change : change;
      }
      if (gain <= best_gain) continue;
      best_gain = gain;
      best = {0, once, more};
    }
  }
  return best;
}

}  // namespace kvflow::store
