// What an engine's RDMA links share: its NICs and their progress threads, its registered memory, and
// threads for the verbs calls that block.
#pragma once

#include "backends/rdma/memory_region.h"
#include "backends/rdma/progress_thread.h"
#include "core/runtime.h"

namespace kvflow {

// The engine's lock guards all of it. The constructor and `stop` are called without that.
class Fabric {
 public:
  using OnRegistered = std::function<void(std::shared_ptr<MemoryRegion>, const Status&)>;

  struct Counters {
    uint64_t connections = 0, registrations = 0;
    std::vector<uint64_t> nbytes_by_nic;
  };

  Fabric(Runtime& runtime, Grants& grants, std::vector<std::unique_ptr<Nic>> nics);

  void granted(uint64_t memory);
  void report(std::map<std::string, uint64_t>& stats) const;
  void stop();

  const std::vector<std::unique_ptr<Nic>>& nics() const { return nics_; }
  ProgressThread& progress_thread(size_t nic) { return *progress_threads_[nic]; }

  // Each kind has threads of its own, so that none waits behind a large registration or an unreachable host.
  enum TaskKind { kRegistering, kConnecting, kStopping };

  // Runs `work` without the lock, and then `done` with it.
  void offload(TaskKind kind, std::function<void()> work, std::function<void(const Status&)> done = nullptr) {
    threads_[kind]->offload(std::move(work), std::move(done));
  }

  // Makes a `QueuePair` or a `MemoryRegion`. Drop the last pointer under the lock: the object is then closed
  // on another thread, and destroyed under the lock.
  template <class T, class... Arguments>
  std::shared_ptr<T> make(Arguments&&... arguments) {
    return {new T(std::forward<Arguments>(arguments)...), [this](T* made) {
              offload(
                  std::is_same_v<T, MemoryRegion> ? kRegistering : kStopping, [made] { made->close(); },
                  [made](const Status&) { delete made; });
            }};
  }

  // Calls back when the memory is registered with every NIC. The first call registers it, until it is
  // revoked.
  void register_memory(uint64_t memory, OnRegistered done);
  // Registers all that the engine has, and all that is `granted` from now on, so that no transfer waits for
  // that.
  void register_ahead();

  std::unordered_map<void*, std::function<void(size_t nic)>> on_port_up;  // By listener.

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
  void port_came_up(size_t nic);

  std::vector<std::unique_ptr<Nic>> nics_;
  std::unique_ptr<Workers> threads_[3];
  std::unordered_map<uint64_t, Entry> regions_;
  bool ahead_ = false;
  std::vector<std::unique_ptr<ProgressThread>> progress_threads_;
};

}  // namespace kvflow
