#include "handoff/lease.h"

namespace kvflow {
namespace {

std::string noun_of(LeaseKind kind) { return kind == LeaseKind::kOffer ? "offer" : "reservation"; }

}  // namespace

Status Lease::Tombstone::why() const {
  return {Code::kExpired, "the " + noun_of(kind) + " has ended (" + outcome + ")"};
}

void Lease::Tombstone::answer(TicketClaim& claim) const {
  if (selections.empty() || claim.request.kind() != kind) return claim.conclude(why());
  ClaimAnswer answer{outcome, {}};
  for (const auto& [geometry, info] : selections) {
    Reader in(info);
    answer.selections.push_back({*geometry, SelectionInfo::decode(in), {}, {}, {}});
  }
  claim.grant(answer.encode());
  claim.conclude({});
}

void Lease::open(std::vector<Selection> selections) {
  const Status status = attempt([&] {
    for (Selection& selection : selections) {
      auto whole = grants_.find(selection.grant);
      const auto narrow =
          grants_.narrow(*whole, selection.blocks, kind_ == LeaseKind::kOffer ? kRead : kWrite);
      Held& held = held_.emplace_back();
      held.geometry = whole->description;
      held.descriptor = narrow->descriptor();
      held.selection = std::move(selection);
      counters().blocks += held.selection.blocks.size();
      held.hold.take(std::move(whole), [this](const Status& why) { conclude(why); });
    }
  });
  if (status.ok()) return;
  conclude(status);
  throw Failure(status);
}

void Lease::start(Readers early, std::function<void(const Tombstone&)> on_concluded) {
  readers_ = std::move(early);
  on_concluded_ = std::move(on_concluded);
  counters().open += 1;
  end_if_complete();
}

void Lease::expire_at(Seconds when) {
  expiry_ = when;
  set_deadline(when, 0);
}

void Lease::admit(TicketClaim& claim) {
  ClaimAnswer answer;
  const Status refusal = attempt([&] {
    if (claim.request.kind() != kind_) {
      throw Failure(Code::kInvalid, kind_ == LeaseKind::kOffer
                                        ? "the ticket is an offer's; use fetch"
                                        : "the ticket is a reservation's; use deliver");
    }
    for (const auto& [geometry, descriptor, selection, hold] : held_) {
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

void Lease::waive(ReaderId reader, Verdict verdict) {
  readers_.waive(reader, verdict);
  end_if_idle_and_complete();
}

void Lease::end_if_idle_and_complete() {
  if (claims_.empty() && !concluded()) end_if_complete();
}

void Lease::end(const char* how, const Status& why) {
  if (concluded()) return;
  outcome.payload = how;
  conclude(why);
}

Lease::Tombstone Lease::tombstone() const {
  Tombstone tombstone{kind_, outcome.payload, {}};
  if (kind_ == LeaseKind::kOffer) return tombstone;
  for (const Held& held : held_) {
    Buffer info;
    tombstone.selections.emplace_back(held.geometry, held.selection.info.encode(info).view());
  }
  return tombstone;
}

void Lease::halt() {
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
  undrained_ = held_.size() + 1;
  for (const Held& held : held_) {
    grants_.revoke(held.descriptor.grant, why, [this, keep = shared_from_this()] {
      --undrained_;
      end_if_still();
    });
  }
  --undrained_;
}

void Lease::report_expiry() {
  Event event;
  event.kind = Event::Kind::kExpired;
  event.payload = noun_of(kind_);
  for (const Held& held : held_) event.id += held.selection.blocks.size();
  runtime_.events.post(std::move(event));
}

void Lease::release() {
  for (const Held& held : held_) counters().blocks -= held.selection.blocks.size();
  held_.clear();
}

}  // namespace kvflow
