// A reliable connection's end, with its own completion queue. One end only reads; the other is only read.
#pragma once

#include <functional>

#include "backends/rdma/nic.h"

namespace kvflow {

class QueuePair : Counted {
 public:
  enum class Role { kReader, kSource };

  // What the other end connects to.
  struct ConnInfo {
    PortAddress port;
    uint32_t number = 0, psn = 0;
  };

  QueuePair(const Nic& nic, Role role, uint64_t tag) : nic(nic), tag(tag), role_(role) {}
  ~QueuePair() {
    if (after_closing) after_closing();
  }

  // These four may block.
  void open();
  void connect(const ConnInfo& theirs);
  void fail();
  void close();

  const ConnInfo& conn_info() const { return conn_info_; }
  bool post(verbs::SendWr* chain);
  // Call before `poll`: a completion that comes before this wakes nobody.
  void arm() { nic.context->req_notify_cq(completions_.get(), 0); }
  int poll(verbs::Completion* into, int count) {
    return nic.context->poll_cq(completions_.get(), count, into);
  }

  const Nic& nic;
  const uint64_t tag;  // Comes back with each wake-up.
  std::function<void()> after_closing;

 private:
  void change(verbs::QpAttr change, int mask, const char* doing);

  const Role role_;
  ConnInfo conn_info_;
  Owned<verbs::Cq> completions_{nullptr, nullptr};
  Owned<verbs::Qp> queues_{nullptr, nullptr};
};

}  // namespace kvflow
