// Says whether the program has loaded a vendor's library, and does not load it.
#pragma once

#include <atomic>

namespace kvflow {

class LoadedLibrary {
 public:
  explicit LoadedLibrary(const char* name) : name_(name) {}

  bool is_loaded();

 private:
  const char* const name_;
  std::atomic<bool> present_{false};
  // Every batch of host buffers asks, and a dlopen that fails has searched the whole library path.
  std::atomic<unsigned long long> absent_after_{0};
};

}  // namespace kvflow
