#include "store/credit.h"

namespace kvflow::store {
namespace {

static_assert(sizeof(Credit::History) == 8);

// With no evidence, a hot set of up to a third of the capacity outlives a scan. A larger guess would cost too
// much when it is wrong.
constexpr Reuse::Credits kFirstGuess{0, 5 * kEpochsPerCapacity / 2, 5 * kEpochsPerCapacity / 2};
constexpr int kHotSetsPerCapacity = 3;

// A credit loses hits before it earns any, so it may fall behind LRU by a share of the capacity, and of the
// bytes stored. Little of a lead is kept, so that a change of traffic is noticed soon.
constexpr double kFirstAllowance = 0.02, kAllowancePerByte = 0.005, kMaxLead = 0.1, kMaxDebt = 1;

// A second return counts only in a later period than the last use. Tensor-parallel ranks and decode workers
// repeat one request's lookups, and that says nothing about the next request.
constexpr int kTicksPerPeriod = 64;

// A ghost's note is its group, and above that the low bits of the epoch of its last use.
constexpr int kGroupBits = 2, kGroupMask = (1 << kGroupBits) - 1, kEpochMask = UINT16_MAX >> kGroupBits;

constexpr int kMaxRun = 32;

}  // namespace

Credit::Credit(uint64_t capacity)
    : capacity_(capacity),
      tick_nbytes_(capacity / 256 + 1),
      reuse_(capacity),
      credits_(kFirstGuess),
      lead_nbytes_(kFirstAllowance * capacity) {}

Credit::History Credit::stored(uint64_t key, uint64_t nbytes, size_t keys) {
  advance(nbytes);
  ghosts_.grow(keys);
  // Ghosts are forgotten one by one, and a single block left without credit would cut off the rest of its
  // prompt. A prompt is put tail first, so the keys that follow a run of ghosts are taken to have come back
  // with them.
  int group = run_ > 2 ? run_group_ : 0;
  if (const auto note = ghosts_.take(key)) {
    end_idle(*note & kGroupMask, (epoch() - (*note >> kGroupBits)) & kEpochMask, nbytes);
    lead_nbytes_ -= nbytes;
    group = run_group_ = std::clamp((*note & kGroupMask) + 1, group, kGroups - 1);
    run_ = std::min(run_ + 2, kMaxRun);
  } else if (run_ > 0) {
    --run_;
  }
  return begin_idle(group, nbytes);
}

Credit::History Credit::copied(Tick rank, uint64_t nbytes) {
  const bool credited = rank > now();
  advance(nbytes);
  return begin_idle(credited, nbytes);
}

void Credit::loaded(uint64_t nbytes) {
  lead_nbytes_ -= nbytes;
  advance(nbytes);
}

void Credit::used(History& history, uint64_t nbytes, bool asked_for) {
  run_ = 0;
  int group = history.group;
  end_idle(group, epoch() - history.used / kTicksPerEpoch, nbytes);
  if (asked_for && group == 0) {
    group = 1;
    if (guessing_ && (returned_nbytes_ += nbytes) > capacity_ / kHotSetsPerCapacity) withdraw_credits();
  } else if (asked_for && history.used / kTicksPerPeriod != ticks_ / kTicksPerPeriod) {
    group = 2;
  }
  history = begin_idle(group, nbytes);
}

void Credit::evicted(uint64_t key, History history) {
  run_ = 0;
  ghosts_.add(key, history.used / kTicksPerEpoch << kGroupBits | history.group);
}

Credit::History Credit::begin_idle(int group, uint64_t nbytes) {
  reuse_.begin_idle(group, nbytes);
  return {ticks_, static_cast<uint64_t>(group)};
}

void Credit::end_idle(int group, uint64_t age, uint64_t nbytes) {
  reuse_.end_idle(group, age, nbytes);
  lead_nbytes_ += nbytes * reuse_.lru_misses(age);
  // From here on there is evidence of how long keys need to stay.
  if (guessing_ && age > kEpochsPerCapacity / kHotSetsPerCapacity + 1) withdraw_credits();
}

void Credit::advance(uint64_t nbytes) {
  const uint64_t before = epoch();
  stored_nbytes_ += std::min(nbytes, capacity_);
  ticks_ = stored_nbytes_ / tick_nbytes_;
  lead_nbytes_ += kAllowancePerByte * nbytes;
  if (epoch() == before) return;
  for (uint64_t past = before; past < epoch(); ++past) reuse_.next_epoch();
  choose_credits();
}

void Credit::choose_credits() {
  lead_nbytes_ = std::clamp(lead_nbytes_, -kMaxDebt * capacity_, kMaxLead * capacity_);
  if (lead_nbytes_ < 0) return withdraw_credits();
  top_rank_ = top_rank();
  if (!guessing_) credits_ = reuse_.best_credits();
}

void Credit::withdraw_credits() {
  // Ranks that were given cannot be lowered, so the clock skips past them.
  skipped_ += top_rank() - now();
  credits_ = {};
  guessing_ = false;
}

}  // namespace kvflow::store
