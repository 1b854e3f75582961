// An engine's own addresses, kept up to date as its ports go down, come up and are renumbered.
#pragma once

#include <functional>
#include <set>
#include <unordered_map>

#include "backends/rdma/port_state.h"

namespace kvflow {

class Fabric;

// The engine's lock guards all of it. The constructor is called without that, and may block.
class Ports {
 public:
  explicit Ports(Fabric& fabric);

  // What peers may be told. A port has none until the engine's memory is registered with it.
  const AddressBook& addresses() const { return addresses_; }
  // Why a port has none.
  const std::string& fault(size_t nic) const { return faults_[nic]; }
  // Those that the memory is registered with. It is not pinned for a port that was never cabled.
  const std::set<size_t>& in_use() const { return in_use_; }

  // Looks at the ports again, tells the listeners of any change, and then calls back.
  void refresh(std::function<void()> done);
  // It offloads nothing more.
  void stop() { stopped_ = true; }

  std::unordered_map<void*, std::function<void()>> on_change;  // By listener.

 private:
  // A port's last failure to register the memory. Each try pins and unpins it, while other registrations
  // wait.
  struct Refusal {
    std::string why;
    Seconds backoff = 0, retry_at = 0;
  };

  void start_refresh();
  void query();
  void borrow_if_need_be();
  void register_next_port();
  void keep_out(size_t nic, const Status& why);
  void publish();
  void finish_refresh();

  Fabric& fabric_;
  AddressBook addresses_;
  std::vector<std::string> faults_;
  std::set<size_t> in_use_;
  std::map<size_t, Refusal> refusals_;  // By port.
  bool has_had_own_ = false, stopped_ = false;

  // One refresh runs at a time, and owns `found_`.
  std::vector<PortState> found_;
  std::vector<std::function<void()>> refreshing_for_, waiting_;
};

}  // namespace kvflow
