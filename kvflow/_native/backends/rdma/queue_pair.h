// A reliable connection's end, with its own completion queue. One end only reads; the other is only read.
#pragma once

#include <functional>

#include "backends/rdma/address.h"
#include "backends/rdma/nic.h"

namespace kvflow {

// No verbs call may be made under the engine's lock. Fabric's threads make those that block, and the NIC's
// progress thread posts and polls, from after `connect` until before `close`.
class QueuePair : Counted {
 public:
  enum class Role { kReader, kSource };

  // What the other end connects to.
  struct ConnInfo {
    PortAddress port;
    uint32_t number = 0, psn = 0;
  };

  // `address` is one of the NIC's.
  QueuePair(const Nic& nic, Role role, const PortAddress& address)
      : nic(nic), role_(role), conn_info_{address} {}
  ~QueuePair() {
    if (after_closing) after_closing();
  }

  // These four may block.
  void open();
  void connect(const ConnInfo& theirs);
  void fail();
  void close();

  // Has an `open` or `connect` that still waits for a thread fail at once. Any thread may call this.
  void abandon() { abandoned_ = true; }

  const ConnInfo& conn_info() const { return conn_info_; }
  bool post(verbs::SendWr* chain);
  // Call before `poll`: a completion that comes before this wakes nobody.
  void arm() { nic.context->req_notify_cq(cq_.get(), 0); }
  int poll(verbs::Completion* into, int count) { return nic.context->poll_cq(cq_.get(), count, into); }

  const Nic& nic;
  std::function<void()> after_closing;  // Set and called under the lock.

 private:
  void check_wanted() const;
  verbs::AhAttr route_to(const PortAddress& theirs) const;
  void modify(verbs::QpAttr attr, int mask, const char* doing);

  const Role role_;
  ConnInfo conn_info_;
  std::atomic<bool> abandoned_{false};
  Owned<verbs::Cq> cq_{nullptr, nullptr};
  Owned<verbs::Qp> qp_{nullptr, nullptr};
};

}  // namespace kvflow
