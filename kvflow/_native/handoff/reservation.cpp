#include "handoff/reservation.h"

namespace kvflow {

Box Box::operator&(const Box& other) const {
  const uint64_t head = std::max(head_begin, other.head_begin),
                 token = std::max(token_begin, other.token_begin);
  return {head, std::max(head, std::min(head_end, other.head_end)), token,
          std::max(token, std::min(token_end, other.token_end))};
}

std::vector<Cargo> Cargo::decode(Reader& in) {
  std::vector<Cargo> all;
  for (auto count = in.get<uint32_t>(); count > 0; --count) {
    all.push_back({in.get<uint64_t>(), in.get<uint32_t>(), in.get<Box>(), in.get_array<uint64_t>()});
  }
  return all;
}

Reservation::Reservation(Runtime& runtime, Grants& grants, std::string key, const std::vector<Cargo>& wanted)
    : Lease(runtime, grants, Kind::kReservation), key_(std::move(key)) {
  for (const Cargo& cargo : wanted) {
    Group& group = groups_.emplace_back(Group{cargo.cache, cargo.box, {}});
    if (cargo.box.area() == 0) continue;
    for (const uint64_t name : std::set(cargo.layers.begin(), cargo.layers.end())) {
      group.layers.push_back({name, cargo.box.area(), {}});
    }
    missing_layers_ += group.layers.size();
  }
}

bool Reservation::is_open(const Promise& promise) {
  uint64_t taken = 0;
  bool by_twins = promise.replica != 0;
  for (const auto& [box, replica] : promise.layer->promised) {
    const uint64_t shared = (box & promise.box).area();
    taken += shared;
    if (shared > 0) by_twins &= replica != 0 && replica != promise.replica;
  }
  if (taken == 0 || (by_twins && taken == promise.box.area())) return taken == 0;
  throw Failure(Code::kInvalid, "it overlaps heads and tokens of a layer that have already been delivered");
}

std::vector<std::string> Reservation::accept(Claim& claim, Reader& terms) {
  if (readers_.any_heard()) throw Failure(Code::kExpired, "the reservation was given up by a sender");
  const auto brought = Cargo::decode(terms);
  std::vector<Promise> promises;
  std::vector<std::string> granted;
  for (Group& group : groups_) {
    std::string& flags = granted.emplace_back();
    const auto cargo = std::find_if(brought.begin(), brought.end(), [&](const Cargo& cargo) {
      return cargo.cache == group.cache || (brought.size() == 1 && groups_.size() == 1);
    });
    if (cargo == brought.end()) continue;
    const Box box = cargo->box & group.box;
    for (const uint64_t name : cargo->layers) {
      const auto layer = std::partition_point(group.layers.begin(), group.layers.end(),
                                              [&](const Layer& layer) { return layer.name < name; });
      const bool wanted = box.area() > 0 && layer != group.layers.end() && layer->name == name;
      flags += wanted && is_open({&*layer, box, cargo->replica});
      if (flags.back()) promises.push_back({&*layer, box, cargo->replica});
    }
  }
  for (const auto& [layer, box, replica] : promises) layer->promised.emplace_back(box, replica);
  promises_[&claim] = std::move(promises);
  return granted;
}

void Reservation::settled(Claim& claim) {
  const auto promises = std::move(promises_.extract(&claim).mapped());
  if (const Status& status = claim.outcome.status; !status.ok()) {
    // A sender that promised nothing is missed only if it found that the two sides cannot be reconciled.
    if (promises.empty() && status.code != Code::kInvalid) return;
    return end("failed", {Code::kPeerLost, "a sender failed: " + status.text});
  }
  for (const auto& [layer, box, replica] : promises) {
    if (layer->missing -= box.area()) continue;
    --missing_layers_;
    Event event;
    event.kind = Event::Kind::kLayer;
    event.id = layer->name;
    event.payload = key_;
    runtime_.events.post(std::move(event));
  }
  // A sender that has nothing for it may still have a claim open, and is not waited for.
  if (missing_layers_ == 0) end("done");
}

void Reservation::review() {
  if (missing_layers_ == 0) return end("done");
  if (!readers_.any_heard()) return;
  readers_.worst() == Verdict::kFailed ? end("failed", {Code::kPeerLost, "a sender failed on another ticket"})
                                       : end("declined");
}

}  // namespace kvflow
