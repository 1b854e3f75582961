// What the parts of the stand-in for libascendcl share. One lock guards all of it.
#pragma once

#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <mutex>
#include <string>

#define EXPORT extern "C" __attribute__((visibility("default")))

// The stand-in for HIXL is another library, which uses these too.
#pragma GCC visibility push(default)
namespace standin {

constexpr int kDevices = 2;

enum Code {
  kUninitialised = 100001,
  kRepeatedInit = 100002,
  kBadParameter = 107000,
  kBadDevice = 107001,
  kNoContext = 107002,
  kWrongContext = 107003,
  kAborted = 107023,
  kUnsupported = 207000,
  kNoMemory = 207001,
  kNoEvents = 207007,
  kNoStreams = 207008,
  kQueueFull = 507002,
  kTimedOut = 507046,
  kMemoryFault = 507053,
  kDriverFault = 507899,
};

struct Location {
  uint32_t id;
  int type;
};
constexpr int kOnHost = 0, kOnDevice = 1, kUnregistered = 2;

using Lock = std::unique_lock<std::mutex>;
using Numbers = std::map<std::string, int64_t>;

struct State {
  std::mutex mutex;
  std::condition_variable changed;
  Numbers settings, gauges, calls;
  std::string violations;
  bool initialised = false;
  bool reaches[kDevices][kDevices] = {};
};
State& state();

struct Failure {
  int code;
  std::string text;
};

// Runs the body of an ACL function under the lock, and turns a Failure into its code and the thread's text.
int call(const char* name, const std::function<void(Lock&)>& body);
// Records a broken rule that the real library would let pass.
void violate(const char* rule);
// Records a broken rule, and fails the call.
void insist(bool kept, const char* rule, int code = kBadParameter);
// Takes one from a setting that counts down, if there is any left.
bool spend(const char* setting);
void* current_context();
int current_device();
bool in_default_context();

}  // namespace standin
#pragma GCC visibility pop
