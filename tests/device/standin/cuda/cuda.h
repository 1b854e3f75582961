// What the parts of the stand-in for libcuda share. It is a driver of CUDA 13.0, with two GPUs.
#pragma once

#include "../streams.h"

namespace standin::cuda {

enum Error {
  kInvalidValue = 1,
  kOutOfMemory = 2,
  kNotInitialised = 3,
  kNoDevice = 100,
  kInvalidDevice = 101,
  kInvalidContext = 201,
  kMapFailed = 205,
  kNoPeerAccess = 217,
  kNoJit = 221,
  kNewerPtx = 222,
  kInvalidHandle = 400,
  kNotFound = 500,
  kIllegalAddress = 700,
  kPeerAccessIsOn = 704,
  kAlreadyRegistered = 712,
  kUnsafeInCapture = 900,
  kCaptureInvalidated = 901,
  kWouldJoinCapture = 906,
  kUnknown = 999,
};

constexpr unsigned kRead = 1, kReadWrite = 3;

using Body = std::function<void(Lock&)>;

// As `call`, with CUDA's codes. The driver must have been started, in this process and not in its parent.
int driver_call(const char* name, const Body& body);
// It also needs a context, and fails once that has had a fault. `body` may ask for `current_gpu`.
int context_call(const char* name, const Body& body);
// The same, for a call that spoils a graph which is being captured, unless this thread is in relaxed mode.
int unsafe_call(const char* name, const Body& body);
// For giving back a resource. It does so even after a fault, since only the process's end could otherwise.
int release_call(const char* name, const Body& body);

// These are the engine's numbers for GPUs. Ordinals follow CUDA_VISIBLE_DEVICES.
int current_gpu();
int gpu_with_ordinal(int ordinal);
// -1 if it is not visible.
int ordinal_of(int gpu);
// Whether the first could be given access to the second's memory.
bool connected(int gpu, int owner);

std::shared_ptr<Stream> find_stream(void* handle);
// Checks that it is not being captured, and queues the task.
void submit(void* stream, Task task);
void check_safe_during_capture();

inline char* pointer(uint64_t address) { return reinterpret_cast<char*>(address); }
inline std::shared_ptr<Allocation> allocation(uint64_t address) {
  return allocation_at(Vendor::kCuda, pointer(address));
}
// What a kernel on that GPU may do to it: 0, `kRead` or `kReadWrite`.
unsigned access_of(const Allocation&, int gpu);
// The reserved range that holds this address, or one of no bytes.
std::pair<uint64_t, size_t> reservation_at(uint64_t address);
// Whether it came by a legacy handle from a process that has died.
bool orphaned(const Allocation&);

// A file with a device's bytes, and after them a page that says whose they are and who has imported them.
int new_shareable_file(int gpu, size_t nbytes);

}  // namespace standin::cuda
