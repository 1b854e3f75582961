// What an engine's HIXL links share: buffers for each device, instances, and threads for HIXL's calls.
#pragma once

#include "backends/backend.h"
#include "backends/hixl/instance.h"

namespace kvflow::hixl {

// The engine's lock guards it. The constructor and `stop` are called without that.
class Fabric {
 public:
  using Opened = std::function<void(Instance*, const Status&)>;

  explicit Fabric(const Backend::Context& context);

  // Allocates the device's buffers in the background, before the program has taken all of its memory.
  void prepare(Device device);
  // Calls back with the instance for that device and address, which the first call starts.
  void open(Device device, const std::string& host, Opened done);
  // Throws unless `open` has given an instance on that device.
  Buffers& buffers(Device device) const;

  // An instance has one connection to a peer. So `connect` waits until any earlier one has had `end_turn`.
  void take_turn(Instance& instance, const std::string& peer, std::function<void()> connect);
  void end_turn(Instance& instance, const std::string& peer);
  void when_disconnected(std::function<void()> done);

  void report(std::map<std::string, uint64_t>& stats) const;
  void stop();

  Runtime& runtime;
  Devices& devices;
  // Connecting and disconnecting can take seconds, so READs have a thread of their own.
  Workers control, reader;

 private:
  Buffers& allocated(Device device, uint64_t nbytes);

  Grants& grants_;
  std::map<Device, Buffers*> opened_;
  std::map<std::pair<Instance*, std::string>, std::deque<std::function<void()>>> turns_;
  std::function<void()> disconnected_;

  // These are made on the control threads, under this mutex and not the engine's lock.
  std::mutex making_;
  std::map<Device, std::unique_ptr<Buffers>> buffers_;
  std::map<std::pair<Device, std::string>, std::unique_ptr<Instance>> instances_;
};

}  // namespace kvflow::hixl
