#include "core/openssl_use.h"

#include <dlfcn.h>
#include <sched.h>

#include <atomic>
#include <cstdlib>

#include "core/clock.h"

namespace kvflow::openssl {
namespace {

// A forked child may have inherited the count of a thread that it does not have.
constexpr Seconds kMaxExitDelay = 1;

std::atomic<int> uses{0};
std::atomic<bool> exiting{false};

void end_uses() {
  exiting = true;
  for (const Seconds until = now() + kMaxExitDelay; uses > 0 && now() < until;) sched_yield();
}

Failure unusable(const std::string& why) {
  return Failure(Code::kInvalid, "encryption needs OpenSSL 1.1.1, 3 or 4, but " + why +
                                     "; install it, or set KVFLOW_ENCRYPT=off at both ends");
}

void* open_newest() {
  for (const char* name : {"libssl.so.4", "libssl.so.3", "libssl.so.1.1"}) {
    if (void* const handle = dlopen(name, RTLD_NOW | RTLD_LOCAL)) return handle;
  }
  throw unusable("no libssl can be loaded");
}

Library load() {
  void* const handle = open_newest();
  const auto find = [&](const char* name) {
    if (void* const function = dlsym(handle, name)) return function;
    throw unusable(std::string("this libssl lacks ") + name);
  };
  Library found;
#define KVFLOW_LOAD(name, signature) \
  found.name = reinterpret_cast<std::add_pointer_t<signature>>(find(#name));
  KVFLOW_OPENSSL(KVFLOW_LOAD)
  // This has OpenSSL register its own handler, which then runs after ours.
  found.ERR_clear_error();
  std::atexit(end_uses);
  return found;
}

const Library& library() {
  static const Library loaded = load();
  return loaded;
}

}  // namespace

Use::Use() : library_(library()) {
  ++uses;
  if (!exiting) return;
  --uses;
  throw Failure(Code::kPeerLost, "the process is exiting");
}

Use::~Use() { --uses; }

void Use::check(bool succeeded, const char* doing, Code code) const {
  if (succeeded) return;
  const char* const reason = library_.ERR_reason_error_string(library_.ERR_get_error());
  library_.ERR_clear_error();  // Python's ssl module shares the thread's queue.
  throw Failure(code, std::string(doing) + (reason ? std::string(": ") + reason : ""));
}

}  // namespace kvflow::openssl
