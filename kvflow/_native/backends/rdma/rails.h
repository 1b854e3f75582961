// A reader's connections to one peer: one from each NIC, made again whenever it breaks.
#pragma once

#include "backends/rdma/send_queue.h"
#include "core/link.h"

namespace kvflow {

// The engine's lock guards all of it.
class Rails : public std::enable_shared_from_this<Rails>, Counted {
 public:
  struct Rail {
    size_t nic = 0, their_nic = 0;
    std::shared_ptr<SendQueue> send_queue;
    bool up = false, dialing = false;
    // It is up, or likely to be soon: it has just broken, or has never been tried. Reads wait for such a
    // rail.
    bool expected = true;
    std::vector<size_t> candidates;  // The peer's NICs, likeliest first.
    size_t failed_dials = 0;
    int breaks = 0;  // Since a slice last landed through it.
    Seconds retry_at = 0, backoff = 0;
  };

  // Lower is better: rails on the memory's own NUMA nodes first, the destination's before the source's.
  static int numa_distance(int nic_node, int dst_node, int their_nic_node, int src_node) {
    const auto apart = [](int one, int other) { return one >= 0 && other >= 0 && one != other; };
    return 2 * apart(nic_node, dst_node) + apart(their_nic_node, src_node);
  }

  Rails(Fabric& fabric, Link& link, std::vector<PortAddress> theirs, std::function<void()> changed);

  void open();
  void close();
  // Dials the rails that are down: those whose backoff is over, or all.
  void retry(bool all);

  // Forgives that NIC's rail its past failures.
  void slice_landed(size_t nic);

  // The least busy of the nearest rails that are up, or null.
  const Rail* best(int dst_node, int src_node) const;
  bool any(bool Rail::* state) const;
  size_t their_nics() const { return theirs_.size(); }
  const std::string& last_fault() const { return last_fault_; }

 private:
  void dial(Rail& rail);
  void send_conn_info(Rail& rail, std::shared_ptr<QueuePair> queue_pair);
  void probe(Rail& rail, std::shared_ptr<QueuePair> queue_pair);
  void dial_failed(Rail& rail, const std::string& why);
  void back_off(Rail& rail, const std::string& why);
  void connection_broke(Rail& rail, const std::string& why, bool path_failed);
  void port_came_up(size_t nic);
  // The callback for one step of a dial: it calls `next` or fails the dial, unless the link has ended.
  std::function<void(const Status&)> then(Rail& rail, std::function<void()> next);

  Fabric& fabric_;
  Link* link_;  // Null once it has ended.
  const std::vector<PortAddress> theirs_;
  std::function<void()> changed_;
  std::vector<Rail> rails_;
  std::string last_fault_ = "the two hosts' ports are of different kinds";
};

}  // namespace kvflow
