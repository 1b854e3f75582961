#include "handoff/leases.h"

#include "handoff/offer.h"
#include "handoff/reservation.h"

namespace kvflow {
namespace {

constexpr size_t kMaxParked = 65536;

enum class Waiver : uint8_t { kDeclined, kFetchFailed, kDeliveryFailed };

// The engine drew such a key itself, so no ticket for it came before its lease. Mirrors handoff/tickets.py.
bool drawn(const std::string& key) { return key[0] == '!'; }

}  // namespace

std::shared_ptr<Lease> Leases::open(const std::string& key, std::vector<Lease::Part> parts,
                                    std::string_view wanted, Seconds ttl, size_t gates) {
  if (live(key) || ended_.find(key)) {
    throw Failure(Code::kInvalid, "the key has been used; an old ticket would open the new blocks");
  }
  std::shared_ptr<Lease> lease;
  if (Reader cargo(wanted); wanted.empty()) {
    lease = std::make_shared<Offer>(runtime_, grants_);
  } else {
    lease = std::make_shared<Reservation>(runtime_, grants_, key, Cargo::decode(cargo));
  }
  lease->open(std::move(parts));
  lease->gates = gates;
  live_.emplace(key, lease);
  ++counts_[static_cast<int>(lease->kind())];

  Early early;
  if (Early* found = early_.find(key)) early = std::move(*found);
  early_.forget(key);
  lease->expire_at(std::max(now() + ttl, early.renewed_until));
  lease->start(std::move(early.readers), [this, key](const Lease::Epitaph& epitaph) {
    --counts_[static_cast<int>(epitaph.kind)];
    ended_.touch(key, epitaph.copy_in(ended_.memory()));
    live_.erase(key);
    serve_parked(key);
  });
  if (gates == 0) serve_parked(key);
  return lease;
}

void Leases::gate_passed(const std::string& key, const Status& status) {
  if (!status.ok()) return find(key).fail(status);
  if (--find(key).gates == 0) serve_parked(key);
}

void Leases::serve_parked(const std::string& key) {
  for (auto next = parked_.lower_bound(key); next != parked_.end() && next->first == key;
       next = parked_.lower_bound(key)) {
    Claim& claim = *next->second;
    parked_.erase(next);
    claim.on_settled = nullptr;
    serve(key, claim);
  }
}

Lease* Leases::live(const std::string& key) {
  const auto found = live_.find(key);
  return found == live_.end() ? nullptr : found->second.get();
}

Lease& Leases::find(const std::string& key) {
  if (Lease* lease = live(key)) return *lease;
  throw Failure(lapse(key));
}

bool Leases::awaited(const std::string& key) { return !drawn(key) && !live(key) && !ended_.find(key); }

Status Leases::lapse(const std::string& key) {
  const auto* epitaph = ended_.find(key);
  return epitaph ? epitaph->why() : Status{Code::kExpired, "the ticket has ended, or was never issued"};
}

void Leases::called(Link& link, uint64_t id, Call kind, Reader& body) {
  if (kind == Call::kArrived) {
    const auto claim = std::dynamic_pointer_cast<Claim>(link.find(body.get<uint64_t>()));
    if (!claim) throw Failure(Code::kExpired, "the reservation has ended");
    claim->conclude({});
    return link.answer(id, {});
  }
  const std::string key(body.get_text());
  if (kind == Call::kClaim) return claim(link, id, key, body.rest());
  kind == Call::kWaive ? waive(key, body) : renew(key, body.get<Seconds>());
  link.answer(id, {});
}

void Leases::claim(Link& link, uint64_t id, const std::string& key, std::string_view terms) {
  if (terms.empty()) throw malformed("a claim with no terms");
  const bool early = awaited(key) || (live(key) && live(key)->gates > 0);
  if (early && parked_.size() == kMaxParked) {
    throw Failure(Code::kCapacity, "65,536 calls already wait there for tickets that have not been issued");
  }
  const auto claim = std::make_shared<Claim>(link.shared_from_this(), std::string(terms));
  link.adopt(claim, id);
  early ? park(key, *claim) : serve(key, *claim);
}

void Leases::park(const std::string& key, Claim& claim) {
  claim.on_settled = [this, place = parked_.emplace(key, &claim)](Claim&) { parked_.erase(place); };
}

void Leases::serve(const std::string& key, Claim& claim) {
  if (Lease* lease = live(key)) return lease->admit(claim);
  if (const auto* epitaph = ended_.find(key)) return epitaph->show(claim);
  claim.conclude(lapse(key));
}

void Leases::waive(const std::string& key, Reader& body) {
  const Seat seat = Seat::decode(body);
  const auto why = body.get<Waiver>();
  const Verdict verdict = why == Waiver::kDeclined ? Verdict::kDeclined : Verdict::kFailed;
  // A call that failed on a ticket of the other kind says nothing about it.
  const auto spared = why == Waiver::kFetchFailed ? Lease::Kind::kReservation : Lease::Kind::kOffer;
  if (Lease* lease = live(key); lease && (why == Waiver::kDeclined || lease->kind() != spared)) {
    return lease->waive(seat, verdict);
  }
  // An early fetch that gave up may be tried again.
  if (awaited(key) && verdict == Verdict::kDeclined) early_.touch(key).readers.waive(seat, verdict);
}

void Leases::renew(const std::string& key, Seconds ttl) {
  if (!(ttl >= 0)) throw malformed("an impossible time to live");
  // It only ever extends, since other readers count on their own renewals.
  if (awaited(key)) {
    Seconds& until = early_.touch(key).renewed_until;
    until = std::max(until, now() + ttl);
  } else {
    Lease& lease = find(key);
    lease.expire_at(std::max(lease.expiry(), now() + ttl));
  }
}

void Leases::close(const Status& why) {
  while (!live_.empty()) live_.begin()->second->conclude(why);
}

}  // namespace kvflow
