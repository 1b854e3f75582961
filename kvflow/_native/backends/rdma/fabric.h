// What an engine's RDMA links share: its NICs with their addresses and progress threads, its registered
// memory, and threads for the verbs calls that block.
#pragma once

#include "backends/rdma/memory_region.h"
#include "backends/rdma/paths.h"
#include "backends/rdma/ports.h"
#include "backends/rdma/progress_thread.h"
#include "core/runtime.h"

namespace kvflow {

// The engine's lock guards all of it. The constructor and `stop` are called without that.
class Fabric {
 public:
  using OnRegistered = std::function<void(std::shared_ptr<MemoryRegion>, const Status&)>;

  struct Counters {
    struct OfNic {
      uint64_t nbytes = 0;
      uint64_t queue_pairs = 0;  // Readers that are up now.
    };

    uint64_t connections = 0, registrations = 0, key_fetches = 0;
    uint64_t detours = 0;  // Searches that ended on another path than the one that they tried first.
    std::vector<OfNic> by_nic;
  };

  Fabric(Runtime& runtime, Grants& grants, Nics nics);

  void granted(uint64_t memory);
  void report(std::map<std::string, uint64_t>& stats) const;
  void stop();

  const Nics& nics() const { return nics_; }
  Ports& ports() { return ports_; }
  ProgressThread& progress_thread(size_t nic) { return *progress_threads_[nic]; }

  // Each kind has threads of its own, so that none waits behind a large registration or an unreachable host.
  enum TaskKind { kRegistering, kOpening, kConnecting, kStopping, kTaskKinds };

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

  // Calls back when the memory is registered with the NICs. The first call registers it, until it is
  // revoked.
  void register_memory(uint64_t memory, OnRegistered done);
  // Registers all that the engine has, and all that is `granted` from now on, so that no transfer waits for
  // that.
  void register_ahead();
  // Adds one more NIC to every registration, or to none.
  void register_all_with(size_t nic, std::function<void(const Status&)> done);

  Runtime& runtime;
  Grants& grants;
  PathHistory history;
  Counters counters;

 private:
  struct Entry {
    std::shared_ptr<MemoryRegion> region;
    std::vector<OnRegistered> waiting;
    bool ready = false;
  };

  void start_threads();
  void finish_registering(uint64_t memory, const Status& status);

  Nics nics_;
  Ports ports_{*this};
  // The NICs for new registrations. The registering thread owns it, so that one which is queued behind
  // `register_all_with` takes that NIC only if it was added.
  std::set<size_t> registering_with_ = ports_.in_use();
  std::unique_ptr<Workers> threads_[kTaskKinds];
  std::unordered_map<uint64_t, Entry> regions_;
  bool ahead_ = false;
  std::vector<std::unique_ptr<ProgressThread>> progress_threads_;
};

}  // namespace kvflow
