#include "handoff/reservation.h"

namespace kvflow {

Reservation::Reservation(Runtime& runtime, Grants& grants, std::string key,
                         const std::vector<Manifest>& wanted)
    : TicketLease(runtime, grants, LeaseKind::kReservation), key_(std::move(key)) {
  for (const Manifest& manifest : wanted) {
    Cache& cache = caches_.emplace_back(Cache{manifest.cache, manifest.box, {}});
    if (manifest.box.area() == 0) continue;
    for (const uint64_t name : std::set(manifest.layers.begin(), manifest.layers.end())) {
      cache.layers.push_back({name, manifest.box.area(), {}});
    }
    missing_layers_ += cache.layers.size();
  }
}

bool Reservation::is_unassigned(const Assignment& wanted) {
  uint64_t taken = 0;
  bool by_replicas = wanted.replica != 0;
  for (const auto& [box, replica] : wanted.layer->assigned) {
    const uint64_t shared = (box & wanted.box).area();
    taken += shared;
    if (shared > 0) by_replicas &= replica != 0 && replica != wanted.replica;
  }
  if (taken == 0 || (by_replicas && taken == wanted.box.area())) return taken == 0;
  throw Failure(Code::kInvalid, "it overlaps heads and tokens of a layer that have already been delivered");
}

void Reservation::accept(const TicketClaim& claim, ClaimAnswer& answer) {
  if (readers_.any_finished()) throw Failure(Code::kExpired, "the reservation was given up by a sender");
  const std::vector<Manifest>& brought = claim.request.manifests;
  std::vector<Assignment> assignments;
  for (size_t i = 0; i < caches_.size(); ++i) {
    Cache& cache = caches_[i];
    const auto manifest = std::find_if(brought.begin(), brought.end(), [&](const Manifest& manifest) {
      return manifest.cache == cache.name || (brought.size() == 1 && caches_.size() == 1);
    });
    if (manifest == brought.end()) continue;
    const Box box = manifest->box & cache.box;
    std::string& flags = answer.selections.at(i).assigned;
    for (const uint64_t name : manifest->layers) {
      const auto layer = std::partition_point(cache.layers.begin(), cache.layers.end(),
                                              [&](const Layer& layer) { return layer.name < name; });
      const bool wanted = box.area() > 0 && layer != cache.layers.end() && layer->name == name;
      flags += wanted && is_unassigned({&*layer, box, manifest->replica});
      if (flags.back()) assignments.push_back({&*layer, box, manifest->replica});
    }
  }
  for (const auto& [layer, box, replica] : assignments) layer->assigned.emplace_back(box, replica);
  assignments_[&claim] = std::move(assignments);
}

void Reservation::settled(const TicketClaim& claim) {
  const auto assignments = std::move(assignments_.extract(&claim).mapped());
  if (const Status& status = claim.outcome.status; !status.ok()) {
    // The failure of a sender with nothing to deliver matters only if it found the two layouts incompatible.
    if (assignments.empty() && status.code != Code::kInvalid) return;
    return end("failed", {Code::kPeerLost, "a sender failed: " + status.text});
  }
  for (const auto& [layer, box, replica] : assignments) {
    if (layer->missing -= box.area()) continue;
    --missing_layers_;
    runtime_.events.post(Event::Kind::kLayer, 0, layer->name, key_);
  }
  // A sender that has nothing for it may still have a claim open, and is not waited for.
  if (missing_layers_ == 0) end("done");
}

void Reservation::end_if_complete() {
  if (missing_layers_ == 0) return end("done");
  if (!readers_.any_finished()) return;
  readers_.worst() == Verdict::kFailed ? end("failed", {Code::kPeerLost, "a sender failed on another ticket"})
                                       : end("declined");
}

}  // namespace kvflow
