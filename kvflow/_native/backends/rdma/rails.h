// A reader's rails to one peer, one from each port, and the addresses that the two ends tell each other.
#pragma once

#include "backends/rdma/rail.h"

namespace kvflow {

// The engine's lock guards all of it.
class Rails : public std::enable_shared_from_this<Rails>, Counted {
 public:
  // Lower is better: rails on the memory's own NUMA nodes first, the destination's before the source's.
  static int numa_distance(int nic_node, int dst_node, int their_nic_node, int src_node) {
    const auto apart = [](int one, int other) { return one >= 0 && other >= 0 && one != other; };
    return 2 * apart(nic_node, dst_node) + apart(their_nic_node, src_node);
  }

  // `told` is what the handshake has said of our addresses.
  Rails(Fabric& fabric, RdmaPeer peer, AddressBook told, std::function<void()> changed);

  void open();
  void close();
  // Dials the rails that lack a connection: those whose backoff is over, or all.
  void retry(bool all);
  // Serves the peer's PORTS.
  void ports_called(uint64_t id, AddressBook theirs);

  // The least busy of the nearest rails that are up, or null.
  Rail* best(int dst_node, int src_node);
  Rail& operator[](size_t nic) { return rails_[nic]; }
  bool any_up() const { return any(&Rail::up); }
  bool any_expected() const { return any(&Rail::expected); }
  bool any_searching() const { return refreshing_ || any(&Rail::searching); }
  const AddressBook& their_addresses() const { return peer_.addresses; }
  size_t their_nics() const { return peer_.addresses.ports.size(); }
  // Why none is up.
  const std::string& fault() const;

 private:
  bool any(bool (Rail::*state)() const) const;
  void own_addresses_changed();
  void tell_addresses(std::function<void()> answered);
  template <class Visit>
  void for_each_rail(Visit visit);

  Fabric& fabric_;
  RdmaPeer peer_;
  AddressBook told_;
  const std::function<void()> changed_;
  std::deque<Rail> rails_;
  bool open_ = false, refreshing_ = false, retrying_all_ = false, visiting_ = false;
};

}  // namespace kvflow
