// What an engine has done and holds, for its metrics. They outlive it, and are read without its lock.
#pragma once

#include <atomic>
#include <iterator>
#include <vector>

#include "core/events.h"

namespace kvflow {

// Written under the engine's lock, so it needs no atomic addition.
template <class Number>
class Counter {
 public:
  void operator+=(Number more) { value_.store(get() + more, std::memory_order_relaxed); }
  void operator-=(Number less) { value_.store(get() - less, std::memory_order_relaxed); }
  Number get() const { return value_.load(std::memory_order_relaxed); }

 private:
  std::atomic<Number> value_{0};
};

class Counters {
 public:
  // The first three are this engine's calls. Peers start the others.
  enum class Role : uint8_t { kPull, kPush, kCopy, kServedPull, kServedPush };
  // The upper ends of the latency buckets. One more bucket takes the rest.
  static constexpr Seconds kBounds[] = {1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 0.01,
                                        0.03, 0.1,  0.3,  1,    3,    10,   30};

  // One series. A histogram's values are its buckets' own counts, and then its sum.
  struct Reading {
    std::string name;
    std::vector<std::string> labels;
    std::vector<double> values;
  };

  // The counts for one kind of lease.
  struct Handoffs {
    void ended(std::string_view ending);

    Counter<uint64_t> open, blocks, endings[5];
  };

  // Each back end and kind of device adds its label while the program loads. Unknown ones count as "other".
  static void add_transport(std::string_view name);

  // A call of this engine's has succeeded.
  void moved(Role role, const Event& outcome);
  // A peer's call has succeeded.
  void served(Role role, uint64_t nbytes) {
    Served& served = served_[role == Role::kServedPush];
    served.count += 1;
    served.nbytes += nbytes;
  }
  void failed(Role role, Code cause) { failures_[static_cast<int>(role)][static_cast<int>(cause)] += 1; }
  void cancelled(Role role) { failed(role, Code::kOk); }

  // For a transfer that may throw before it has become an operation. Bad arguments are not counted.
  template <class Begin>
  auto counting_refusal(Role role, Begin&& begin) {
    try {
      return begin();
    } catch (...) {
      const Status refusal = current_failure();
      if (refusal.code != Code::kInvalid) failed(role, refusal.code);
      throw Failure(refusal);
    }
  }

  std::vector<Reading> read() const;

  Counter<uint64_t> in_flight;
  Handoffs handoffs[2];  // By `LeaseKind`.

 private:
  static constexpr size_t kOwnRoles = 3, kRoles = 5, kMaxTransports = 16;

  struct Moved {
    Counter<uint64_t> nbytes, buckets[std::size(kBounds) + 1];
    Counter<Seconds> seconds;
  };
  struct Served {
    Counter<uint64_t> count, nbytes;
  };

  Moved moved_[kOwnRoles][kMaxTransports];
  Served served_[kRoles - kOwnRoles];
  Counter<uint64_t> failures_[kRoles][static_cast<int>(Code::kLast) + 1];
};

}  // namespace kvflow
