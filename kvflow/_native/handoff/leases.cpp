#include "handoff/leases.h"

#include "handoff/offer.h"
#include "handoff/reservation.h"

namespace kvflow {
namespace {

constexpr size_t kMaxParked = 65536;

// The engine generated such a key, so no ticket for it came before its lease. Mirrors handoff/tickets.py.
bool is_generated(const std::string& key) { return key[0] == '!'; }

}  // namespace

std::shared_ptr<TicketLease> Leases::open(const std::string& key,
                                          std::vector<TicketLease::Selection> selections,
                                          const std::vector<Manifest>& wanted, Seconds ttl, size_t events) {
  if (live(key) || ended_.find(key)) {
    throw Failure(Code::kInvalid, "the key has been used; an old ticket would open the new blocks");
  }
  std::shared_ptr<TicketLease> lease;
  if (wanted.empty()) {
    lease = std::make_shared<Offer>(runtime_, grants_);
  } else {
    lease = std::make_shared<Reservation>(runtime_, grants_, key, wanted);
  }
  lease->open(std::move(selections));
  lease->events = events;
  live_.emplace(key, lease);

  Early early;
  if (Early* found = early_.find(key)) early = std::move(*found);
  early_.forget(key);
  lease->expire_at(std::max(now() + ttl, early.renewed_until));
  lease->start(std::move(early.readers), [this, key](const TicketLease::Tombstone& tombstone) {
    ended_.touch(key, tombstone.copy_in(ended_.memory()));
    live_.erase(key);
    serve_parked(key);
  });
  if (events == 0) serve_parked(key);
  return lease;
}

void Leases::event_reached(const std::string& key, const Status& status) {
  if (!status.ok()) return find(key).fail(status);
  if (--find(key).events == 0) serve_parked(key);
}

void Leases::serve_parked(const std::string& key) {
  for (auto next = parked_.lower_bound(key); next != parked_.end() && next->first == key;
       next = parked_.lower_bound(key)) {
    TicketClaim& claim = *next->second;
    parked_.erase(next);
    claim.on_settled = nullptr;
    serve(claim);
  }
}

TicketLease* Leases::live(const std::string& key) {
  const auto found = live_.find(key);
  return found == live_.end() ? nullptr : found->second.get();
}

TicketLease& Leases::find(const std::string& key) {
  if (TicketLease* lease = live(key)) return *lease;
  throw Failure(why_gone(key));
}

bool Leases::awaited(const std::string& key) { return !is_generated(key) && !live(key) && !ended_.find(key); }

Status Leases::why_gone(const std::string& key) {
  const auto* tombstone = ended_.find(key);
  return tombstone ? tombstone->why() : Status{Code::kExpired, "the ticket has ended, or was never issued"};
}

void Leases::called(Link& link, uint64_t id, Call kind, Reader& body) {
  if (kind == Call::kClaim) return claim(link, id, ClaimRequest::decode(body));
  if (kind == Call::kArrived) arrived(link, decode_arrived(body));
  if (kind == Call::kWaive) waive(body);
  if (kind == Call::kRenew) renew(body);
  link.answer(id, {});
}

void Leases::claim(Link& link, uint64_t id, ClaimRequest request) {
  const TicketLease* lease = live(request.key);
  const bool early = lease ? lease->events > 0 : awaited(request.key);
  if (early && parked_.size() == kMaxParked) {
    throw Failure(Code::kCapacity, "65,536 calls already wait there for tickets that have not been issued");
  }
  const auto claim = std::make_shared<TicketClaim>(link.shared_from_this(), std::move(request));
  link.adopt(claim, id);
  early ? park(*claim) : serve(*claim);
}

void Leases::park(TicketClaim& claim) {
  const auto place = parked_.emplace(claim.request.key, &claim);
  claim.on_settled = [this, place](Claim&) { parked_.erase(place); };
}

void Leases::serve(TicketClaim& claim) {
  const std::string& key = claim.request.key;
  if (TicketLease* lease = live(key)) return lease->admit(claim);
  if (const auto* tombstone = ended_.find(key)) return tombstone->answer(claim);
  claim.conclude(why_gone(key));
}

void Leases::arrived(Link& link, uint64_t claim_id) {
  const auto claim = std::dynamic_pointer_cast<TicketClaim>(link.find(claim_id));
  if (!claim) throw Failure(Code::kExpired, "the reservation has ended");
  claim->conclude({});
}

void Leases::waive(Reader& body) {
  const auto [key, reader, reason] = decode_waive(body);
  const bool declined = reason == ReleaseReason::kDeclined;
  // A call that failed on a ticket of the other kind says nothing about it.
  const auto kind = reason == ReleaseReason::kFetchFailed ? LeaseKind::kOffer : LeaseKind::kReservation;
  if (TicketLease* lease = live(key); lease && (declined || lease->kind() == kind)) {
    return lease->waive(reader, declined ? Verdict::kDeclined : Verdict::kFailed);
  }
  // An early failure is not remembered, so that the call may be tried again.
  if (declined && awaited(key)) early_.touch(key).readers.waive(reader, Verdict::kDeclined);
}

void Leases::renew(Reader& body) {
  const auto [key, ttl] = decode_renew(body);
  // It only ever extends, since other readers count on their own renewals.
  if (awaited(key)) {
    Seconds& until = early_.touch(key).renewed_until;
    until = std::max(until, now() + ttl);
  } else {
    TicketLease& lease = find(key);
    lease.expire_at(std::max(lease.expiry(), now() + ttl));
  }
}

void Leases::close(const Status& why) {
  while (!live_.empty()) live_.begin()->second->conclude(why);
}

}  // namespace kvflow
