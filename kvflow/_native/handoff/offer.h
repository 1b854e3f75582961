// A lease that ends when each of its readers has fetched, failed or declined.
#pragma once

#include "handoff/ticket_lease.h"

namespace kvflow {

class Offer : public TicketLease {
 public:
  Offer(Runtime& runtime, Grants& grants) : TicketLease(runtime, grants, LeaseKind::kOffer) {}

 private:
  void accept(const TicketClaim& claim, ClaimAnswer&) override {
    const ReaderId reader = claim.request.reader;
    if (readers_.admit(reader)) return;
    throw Failure(Code::kExpired, "reader " + std::to_string(reader.index) + " of " +
                                      std::to_string(reader.count) +
                                      " has already used or declined the ticket");
  }

  void settled(const TicketClaim& claim) override {
    readers_.finish(claim.request.reader, claim.outcome.status.ok() ? Verdict::kFetched : Verdict::kFailed);
  }

  void end_if_complete() override {
    constexpr const char* kOutcomes[] = {"declined", "done", "failed"};
    if (readers_.all_finished()) end(kOutcomes[static_cast<int>(readers_.worst())]);
  }
};

}  // namespace kvflow
