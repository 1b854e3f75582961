// What an engine's RDMA links share: its NICs, its registered memory, and threads for the calls that block.
#pragma once

#include "backends/rdma/memory_region.h"
#include "backends/rdma/queue_pair.h"
#include "core/service.h"

namespace kvflow {

class Fabric {
 public:
  using OnRegistered = std::function<void(std::shared_ptr<MemoryRegion>, const Status&)>;
  using PortNews = std::function<void(size_t nic, bool up)>;

  struct Counters {
    uint64_t requests = 0, doorbells = 0, completions = 0;
    uint64_t most_slots = 0;   // In use at once, on any queue.
    uint64_t cold_starts = 0;  // Doorbells that found their queue empty.
    uint64_t connections = 0, registrations = 0;
    std::vector<uint64_t> nbytes_by_nic;
  };

  Fabric(Runtime& runtime, Grants& grants, std::vector<std::unique_ptr<Nic>> nics);

  void granted(uint64_t memory);
  void report(std::map<std::string, uint64_t>& stats) const;
  void stop();

  const std::vector<std::unique_ptr<Nic>>& nics() const { return nics_; }

  // Each has threads of its own, so that none waits behind gigabytes being registered, or a host that is
  // gone.
  enum TaskKind { kRegistering, kConnecting, kStopping };

  // Runs `work` without the lock, and then `done` with it.
  void offload(TaskKind kind, std::function<void()> work, std::function<void(const Status&)> done = nullptr);

  // Its last owner must let go under the lock. It is then closed on a thread of ours, and destroyed.
  template <class T, class... Arguments>
  std::shared_ptr<T> make(Arguments&&... arguments) {
    return {new T(std::forward<Arguments>(arguments)...), [this](T* made) {
              offload(
                  std::is_same_v<T, MemoryRegion> ? kRegistering : kStopping, [made] { made->close(); },
                  [made](const Status&) { delete made; });
            }};
  }

  // Calls back once the memory is registered, which happens once.
  void register_memory(uint64_t memory, OnRegistered region);
  // Registers all that the engine has, or is given from now on, so that no transfer waits for that.
  void register_ahead();

  uint64_t new_tag() { return ++last_tag_; }
  std::unordered_map<uint64_t, std::function<void()>> on_completion;  // By a queue pair's tag.
  std::unordered_map<void*, PortNews> on_port_news;

  Runtime& runtime;
  Grants& grants;
  Counters counters;

 private:
  struct Entry {
    std::shared_ptr<MemoryRegion> region;
    std::vector<OnRegistered> waiting;
    bool ready = false;
  };

  void finish_registering(uint64_t memory, const Status& status);
  void take_wake_ups(const Nic& nic);
  void take_news(size_t nic);

  std::vector<std::unique_ptr<Nic>> nics_;
  std::unique_ptr<Workers> threads_[3];
  std::unordered_map<uint64_t, Entry> regions_;
  uint64_t last_tag_ = 0;
  bool ahead_ = false;
};

}  // namespace kvflow
