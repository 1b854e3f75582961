#include "handoff/ticket_lease.h"

namespace kvflow {
namespace {

std::string noun_of(LeaseKind kind) { return kind == LeaseKind::kOffer ? "offer" : "reservation"; }

}  // namespace

Status TicketLease::Tombstone::why() const {
  return {Code::kExpired, "the " + noun_of(kind) + " has ended (" + outcome + ")"};
}

void TicketLease::Tombstone::answer(TicketClaim& claim) const {
  if (selections.empty() || claim.request.kind() != kind) return claim.conclude(why());
  ClaimAnswer answer{outcome, {}};
  for (const auto& [geometry, info] : selections) {
    Reader in(info);
    answer.selections.push_back({*geometry, SelectionInfo::decode(in), {}, {}, {}});
  }
  claim.grant(answer.encode());
  claim.conclude({});
}

void TicketLease::open(std::vector<Selection> selections) {
  const Status status = attempt([&] {
    for (Selection& selection : selections) {
      const Grant& grant =
          add(selection.grant, selection.blocks, kind_ == LeaseKind::kOffer ? kRead : kWrite);
      held_.push_back({grant.description, grant.descriptor(), std::move(selection)});
      counters().blocks += held_.back().selection.blocks.size();
    }
  });
  if (status.ok()) return;
  conclude(status);
  throw Failure(status);
}

void TicketLease::start(Readers early, std::function<void(const Tombstone&)> on_concluded) {
  readers_ = std::move(early);
  on_concluded_ = std::move(on_concluded);
  counters().open += 1;
  end_if_complete();
}

void TicketLease::expire_at(Seconds when) {
  expiry_ = when;
  set_deadline(when, 0);
}

void TicketLease::admit(TicketClaim& claim) {
  ClaimAnswer answer;
  const Status refusal = attempt([&] {
    if (claim.request.kind() != kind_) {
      throw Failure(Code::kInvalid, kind_ == LeaseKind::kOffer
                                        ? "the ticket is an offer's; use fetch"
                                        : "the ticket is a reservation's; use deliver");
    }
    for (const auto& [geometry, descriptor, selection] : held_) {
      answer.selections.push_back({*geometry, selection.info, descriptor, selection.blocks, {}});
    }
    accept(claim, answer);
  });
  if (!refusal.ok()) return claim.conclude(refusal);
  claims_.insert(&claim);
  claim.on_settled = [this, &claim](Claim&) {
    const auto keep = shared_from_this();
    claims_.erase(&claim);
    settled(claim);
    end_if_idle_and_complete();
  };
  claim.grant(answer.encode());
}

void TicketLease::waive(ReaderId reader, Verdict verdict) {
  readers_.waive(reader, verdict);
  end_if_idle_and_complete();
}

void TicketLease::end_if_idle_and_complete() {
  if (claims_.empty() && !concluded()) end_if_complete();
}

void TicketLease::end(const char* how, const Status& why) {
  if (concluded()) return;
  outcome.payload = how;
  conclude(why);
}

TicketLease::Tombstone TicketLease::tombstone() const {
  Tombstone tombstone{kind_, outcome.payload, {}};
  if (kind_ == LeaseKind::kOffer) return tombstone;
  for (const Held& held : held_) {
    Buffer info;
    tombstone.selections.emplace_back(held.geometry, held.selection.info.encode(info).view());
  }
  return tombstone;
}

void TicketLease::halt() {
  if (outcome.payload.empty()) {
    outcome.payload = outcome.status.code == Code::kDeadline ? "expired" : "revoked";
    outcome.status = {};
    if (outcome.payload == "expired") report_expiry();
  }
  const Tombstone ended = tombstone();
  const Status why = ended.why();
  if (on_concluded_) {
    counters().ended(outcome.payload);
    on_concluded_(ended);
  }
  for (TicketClaim* claim : std::exchange(claims_, {})) {
    claim->on_settled = nullptr;
    claim->conclude(why);
  }
  revoke_grants(why);
}

void TicketLease::report_expiry() {
  uint64_t blocks = 0;
  for (const Held& held : held_) blocks += held.selection.blocks.size();
  runtime_.events.post(Event::Kind::kExpired, 0, blocks, noun_of(kind_));
}

void TicketLease::release() {
  for (const Held& held : held_) counters().blocks -= held.selection.blocks.size();
  held_.clear();
  Lease::release();
}

}  // namespace kvflow
