#include "handoff/lease.h"

namespace kvflow {
namespace {

std::string noun_of(Lease::Kind kind) { return kind == Lease::Kind::kOffer ? "offer" : "reservation"; }

}  // namespace

Status Lease::Epitaph::why() const {
  return {Code::kExpired, "the " + noun_of(kind) + " has ended (" + ending + ")"};
}

void Lease::Epitaph::show(Claim& claim) const {
  if (parts.empty() || Reader(claim.terms()).get<Kind>() != kind) return claim.conclude(why());
  Buffer out;
  for (const auto& [description, note] : parts) {
    out.put_text(*description).put_text(note).put_text({}).put_text({}).put_text(ending);
  }
  claim.grant(out.view());
  claim.conclude({});
}

void Lease::open(std::vector<Part> parts) {
  const Status status = attempt([&] {
    for (Part& part : parts) {
      auto whole = grants_.find(part.grant);
      const auto narrow = grants_.narrow(*whole, part.blocks, kind_ == Kind::kOffer ? kRead : kWrite);
      Opened& opened = opened_.emplace_back();
      opened.description = whole->description;
      opened.descriptor = narrow->descriptor();
      opened.part = std::move(part);
      counters().blocks += opened.part.blocks.size();
      opened.hold.take(std::move(whole), [this](const Status& why) { conclude(why); });
    }
  });
  if (status.ok()) return;
  conclude(status);
  throw Failure(status);
}

void Lease::start(Readers early, std::function<void(const Epitaph&)> on_concluded) {
  readers_ = std::move(early);
  on_concluded_ = std::move(on_concluded);
  counters().open += 1;
  review();
}

void Lease::expire_at(Seconds when) {
  expiry_ = when;
  set_deadline(when, 0);
}

void Lease::admit(Claim& claim) {
  std::vector<std::string> layers;
  const Status refusal = attempt([&] {
    Reader terms(claim.terms());
    if (terms.get<Kind>() != kind_) {
      throw Failure(Code::kInvalid, kind_ == Kind::kOffer ? "the ticket is an offer's; use fetch"
                                                          : "the ticket is a reservation's; use deliver");
    }
    layers = accept(claim, terms);
  });
  if (!refusal.ok()) return claim.conclude(refusal);
  claims_.insert(&claim);
  claim.on_settled = [this](Claim& claim) {
    const auto keep = shared_from_this();
    claims_.erase(&claim);
    settled(claim);
    review_if_idle();
  };
  layers.resize(opened_.size());
  auto granted = layers.begin();
  Buffer out;
  for (const Opened& opened : opened_) {
    out.put_text(*opened.description).put_text(opened.part.note).put_text(opened.descriptor.encoded());
    out.put_array(opened.part.blocks).put_text(*granted++);
  }
  claim.grant(out.view());
}

void Lease::waive(Seat seat, Verdict verdict) {
  readers_.waive(seat, verdict);
  review_if_idle();
}

void Lease::review_if_idle() {
  if (claims_.empty() && !concluded()) review();
}

void Lease::end(const char* ending, const Status& why) {
  if (concluded()) return;
  outcome.payload = ending;
  conclude(why);
}

Lease::Epitaph Lease::epitaph() const {
  Epitaph epitaph{kind_, outcome.payload, {}};
  // A sender that had nothing for it, or is a replica, may come after the end and must succeed.
  if (kind_ == Kind::kReservation) {
    for (const Opened& opened : opened_) epitaph.parts.emplace_back(opened.description, opened.part.note);
  }
  return epitaph;
}

void Lease::halt() {
  if (outcome.payload.empty()) {
    outcome.payload = outcome.status.code == Code::kDeadline ? "expired" : "revoked";
    outcome.status = {};
    if (outcome.payload == "expired") tell_of_expiry();
  }
  const Epitaph last_words = epitaph();
  const Status why = last_words.why();
  if (on_concluded_) {
    counters().ended(outcome.payload);
    on_concluded_(last_words);
  }
  for (Claim* claim : std::exchange(claims_, {})) {
    claim->on_settled = nullptr;
    claim->conclude(why);
  }
  undrained_ = opened_.size() + 1;
  for (const Opened& opened : opened_) {
    grants_.revoke(opened.descriptor.grant, why, [this, keep = shared_from_this()] {
      --undrained_;
      end_if_still();
    });
  }
  --undrained_;
}

void Lease::tell_of_expiry() {
  Event event;
  event.kind = Event::Kind::kExpired;
  event.payload = noun_of(kind_);
  for (const Opened& opened : opened_) event.id += opened.part.blocks.size();
  runtime_.events.post(std::move(event));
}

void Lease::release() {
  for (const Opened& opened : opened_) counters().blocks -= opened.part.blocks.size();
  opened_.clear();
}

}  // namespace kvflow
