// The engine under the stand-ins for libascendcl, HIXL and libcuda: its state, which one lock guards.
#pragma once

#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <mutex>
#include <string>

#define EXPORT extern "C" __attribute__((visibility("default")))

// Each stand-in is a library of its own, which uses these.
#pragma GCC visibility push(default)
namespace standin {

// Each vendor has this many. The engine numbers the NPUs first, and then the GPUs.
constexpr int kDevices = 2;

// The numbers are ACL's. CUDA's calls translate them.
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

using Lock = std::unique_lock<std::mutex>;
using Numbers = std::map<std::string, int64_t>;

struct State {
  std::mutex mutex;
  std::condition_variable changed;
  Numbers settings, gauges, calls;
  std::string violations;
  bool reaches[2 * kDevices][2 * kDevices] = {};
  // A GPU's fault, which lasts.
  int faults[2 * kDevices] = {};
};
State& state();

struct Failure {
  int code;
  std::string text;
};

// Runs the body of a vendor's function under the lock, and turns a Failure into its code and the thread's
// text.
int call(const char* name, const std::function<void(Lock&)>& body);
// Records a broken rule that the real library would let pass.
void violate(const char* rule);
// Records a broken rule, and fails the call.
void insist(bool kept, const char* rule, int code = kBadParameter);
// Takes one from a setting that counts down, if there is any left.
bool spend(const char* setting);
// The text of this thread's last failure.
std::string& recent_error();

}  // namespace standin
#pragma GCC visibility pop
