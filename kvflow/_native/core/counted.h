// Counts live native objects, so that tests can find leaks.
#pragma once

#include <atomic>
#include <cstdint>

namespace kvflow {

class Counted {
 public:
  Counted(const Counted&) = delete;
  Counted& operator=(const Counted&) = delete;

  static int64_t alive() { return alive_.load(); }

 protected:
  Counted() { alive_.fetch_add(1, std::memory_order_relaxed); }
  ~Counted() { alive_.fetch_sub(1, std::memory_order_relaxed); }

 private:
  static inline std::atomic<int64_t> alive_{0};
};

}  // namespace kvflow
