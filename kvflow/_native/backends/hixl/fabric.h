// What an engine's HIXL links share: buffers for each device, instances, and threads for HIXL's calls.
#pragma once

#include <set>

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

  // The links have ended. Calls back when every instance has disconnected and finished.
  void wind_down(std::function<void()> done);
  void report(std::map<std::string, uint64_t>& stats) const;
  void stop();

  Runtime& runtime;
  Devices& devices;
  // Starting, connecting and disconnecting can each take seconds, and must not hold up READs or each other.
  Workers opener, closer, reader;
  // The reader's turns that have begun, and those that have ended. They differ while it is in HIXL.
  uint64_t polls_begun = 0, polls_ended = 0;

 private:
  using Place = std::pair<Device, std::string>;  // And a host.

  Buffers& allocated(Device device, uint64_t nbytes);
  void make(std::function<void()> work, std::function<void(const Status&)> done);
  void finish_if_idle();

  Grants& grants_;
  std::set<Device> prepared_;
  std::map<Place, Instance*> started_;
  std::map<Device, Buffers*> in_use_;
  // For each connection, those that wait to replace it.
  std::map<std::pair<Instance*, std::string>, std::deque<std::function<void()>>> turns_;
  int being_made_ = 0;
  std::function<void()> wound_down_;

  // These are made on the opener's threads, under this mutex and not the engine's lock.
  std::mutex making_;
  std::map<Device, std::unique_ptr<Buffers>> buffers_;
  std::map<Place, std::unique_ptr<Instance>> instances_;
};

}  // namespace kvflow::hixl
