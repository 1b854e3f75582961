// A lease that ends when each of its readers has fetched, failed or declined.
#pragma once

#include "handoff/lease.h"

namespace kvflow {

class Offer : public Lease {
 public:
  Offer(Runtime& runtime, Grants& grants) : Lease(runtime, grants, Kind::kOffer) {}

 private:
  std::vector<std::string> accept(Claim& claim, Reader& terms) override {
    const Seat seat = Seat::decode(terms);
    if (!readers_.seat(seat)) {
      throw Failure(Code::kExpired, "reader " + std::to_string(seat.index) + " of " +
                                        std::to_string(seat.count) +
                                        " has already used or declined the ticket");
    }
    seats_[&claim] = seat;
    return {};
  }

  void settled(Claim& claim) override {
    const Seat seat = seats_.extract(&claim).mapped();
    readers_.hear(seat, claim.outcome.status.ok() ? Verdict::kFetched : Verdict::kFailed);
  }

  void review() override {
    constexpr const char* kEndings[] = {"declined", "done", "failed"};
    if (readers_.all_heard()) end(kEndings[static_cast<int>(readers_.worst())]);
  }

  std::map<Claim*, Seat> seats_;
};

}  // namespace kvflow
