// One client's call on a node. It may wait before it is answered, and may then hold values under a lease.
//
// It is a claim, so a client that cancels, dies or falls silent ends it with no further code.
#pragma once

#include "core/claim.h"
#include "core/lease.h"
#include "store/fields.h"
#include "store/node.h"

namespace kvflow::store {

class Visit : public Claim {
 public:
  Visit(Link& link, Node& node);

  // False if it still waits.
  bool try_to_answer();
  // Whether it has lent values that are being copied to another node.
  virtual bool exports() const { return false; }

 protected:
  // The count has 24 bits, and one call holds a value at most once for each of its keys.
  static constexpr uint32_t kMaxHolders = 1 << 23;

  // Answers, or gives false to be called again after the node's next change. `overdue` is true once the time
  // of `wait_at_most` has passed.
  virtual bool step(bool overdue) = 0;
  // Nothing uses the lease any more.
  virtual void finish() { release_all(); }

  void wait_at_most(Seconds seconds);
  // Answers, and ends.
  void reply(std::string_view answer);
  // Answers with the grant of a lease on the node's memory, and then `rest`. With no `access` there is no
  // lease, and the visit ends.
  void lend(uint8_t access, Seconds ttl, const Buffer& rest);

  void hold(Id id);
  // The last goes first, so that a prefix loses its tail before its head.
  void release_all();

  const std::shared_ptr<Node> node_;
  Index& index_;
  std::vector<Id> held_;
  std::shared_ptr<const Grant> lent_;

 private:
  void halt() override;
  bool busy() const override { return lease_ && !lease_->ended(); }

  Timer timer_;
  bool waiting_ = true, overdue_ = false, timed_ = false;
  std::shared_ptr<Lease> lease_;
};

}  // namespace kvflow::store
