// Loads OpenSSL, and keeps it from being torn down under a thread that is using it.
#pragma once

#include "core/openssl.h"
#include "core/status.h"

namespace kvflow::openssl {

// Calls go through one of these. OpenSSL frees its state when the process exits, while an engine that was
// not closed still has its threads. So the exit waits for each use, and after it a new one throws.
class Use {
 public:
  // It also throws if the library cannot be loaded.
  Use();
  ~Use();
  Use(const Use&) = delete;

  const Library* operator->() const { return &library_; }

  // Throws what OpenSSL says went wrong in this thread's last call, if it did not succeed.
  void check(bool succeeded, const char* doing, Code code = Code::kPeerLost) const;

 private:
  const Library& library_;
};

// As in "OpenSSL 3.0.2 15 Mar 2022". It throws if the library cannot be loaded.
inline const char* version() { return Use()->OpenSSL_version(0); }

// For a `std::unique_ptr`. Nothing needs freeing once the process exits.
template <void (*Library::*kFree)(void*)>
class Free {
 public:
  void operator()(void* object) const noexcept {
    try {
      (Use().operator->()->*kFree)(object);
    } catch (...) {
    }
  }
};

}  // namespace kvflow::openssl
