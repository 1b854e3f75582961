// A lease on blocks that the holders of one ticket may claim: an offer or a reservation.
#pragma once

#include <memory_resource>

#include "core/claim.h"
#include "core/lease.h"
#include "handoff/readers.h"

namespace kvflow {

// A peer's claim on a lease, which may not exist yet.
struct TicketClaim : Claim {
  TicketClaim(std::shared_ptr<Link> link, ClaimRequest request)
      : Claim(std::move(link)), request(std::move(request)) {}

  const ClaimRequest request;
};

class TicketLease : public Lease {
 public:
  // Some blocks of one cache.
  struct Selection {
    uint64_t grant = 0;
    std::vector<uint32_t> blocks;
    SelectionInfo info;
  };

  // What is kept of a lease that has ended, to answer late calls.
  struct Tombstone {
    LeaseKind kind;
    std::string outcome;
    // Only for a reservation: each cache's geometry, and its encoded `SelectionInfo`.
    std::pmr::vector<std::pair<std::shared_ptr<const std::string>, std::pmr::string>> selections;

    Tombstone copy_in(std::pmr::memory_resource* memory) const {
      return {kind, outcome, {selections, memory}};
    }
    Status why() const;
    void answer(TicketClaim& claim) const;
  };

  TicketLease(Runtime& runtime, Grants& grants, LeaseKind kind) : Lease(runtime, grants), kind_(kind) {}

  // Throws, and holds nothing, if a cache is gone.
  void open(std::vector<Selection> selections);
  // `early` are the readers that declined before the lease existed.
  void start(Readers early, std::function<void(const Tombstone&)> on_concluded);

  LeaseKind kind() const { return kind_; }
  Seconds expiry() const { return expiry_; }
  void expire_at(Seconds when);

  // Claims wait until this is 0: the caller's streams have yet to write the blocks, or to finish with them.
  size_t events = 0;
  void fail(const Status& why) { end("failed", why); }

  // Grants the claim or refuses it.
  void admit(TicketClaim& claim);
  void waive(ReaderId reader, Verdict verdict);

 protected:
  // Throws to refuse. May assign layers in the answer.
  virtual void accept(const TicketClaim& claim, ClaimAnswer& answer) = 0;
  virtual void settled(const TicketClaim& claim) = 0;
  // Called only while no claim is open.
  virtual void end_if_complete() = 0;

  void end(const char* how, const Status& why = {});

  Readers readers_;

 private:
  struct Held {
    std::shared_ptr<const std::string> geometry;
    MemoryDescriptor descriptor;  // Of the narrow grant.
    Selection selection;
  };

  void end_if_idle_and_complete();
  void report_expiry();
  Tombstone tombstone() const;
  void halt() override;
  void release() override;
  Counters::Handoffs& counters() { return runtime_.counters->handoffs[static_cast<int>(kind_)]; }

  const LeaseKind kind_;
  std::vector<Held> held_;
  std::unordered_set<TicketClaim*> claims_;
  std::function<void(const Tombstone&)> on_concluded_;
  Seconds expiry_ = 0;
};

}  // namespace kvflow
