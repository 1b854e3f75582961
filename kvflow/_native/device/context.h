// What callers' own threads do with ACL: find where memory lies, and mark a point in a stream.
#pragma once

#include "staging/depot.h"

namespace kvflow {

// The device's default context, which torch uses too. Finding it may make it this thread's.
void* default_context(int device);

// Makes a device's default context this thread's for a while.
class OnDevice {
 public:
  explicit OnDevice(int device);
  ~OnDevice();
  OnDevice(const OnDevice&) = delete;

 private:
  void* before_ = nullptr;
};

// Ordinary host memory unless ACL is in use and knows better. Throws if it is in use and will not say.
Device place_of(uint64_t address);

class StreamGate : public Gate {
 public:
  StreamGate(int device, uint64_t stream);
  ~StreamGate() override;

  // Called on the device's thread.
  bool passed() const;

  const int device;
  const uint64_t stream;
  uint64_t number = 0;  // Grows with each gate that is recorded.

 private:
  void* event_ = nullptr;
  int generation_;
};

}  // namespace kvflow
