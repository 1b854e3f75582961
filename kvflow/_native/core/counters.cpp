#include "core/counters.h"

#include <algorithm>

namespace kvflow {
namespace {

constexpr const char* kRoleNames[] = {"pull", "push", "copy", "pull", "push"};
constexpr const char* kKindNames[] = {"offer", "reservation"};
constexpr std::string_view kEndingNames[] = {"done", "declined", "expired", "revoked", "failed"};
// In the order of `Code`, and named after the classes in errors.py.
constexpr const char* kCauseNames[] = {"cancelled", "invalid_argument", "not_found", "access_denied",
                                       "expired",   "peer_lost",        "deadline",  "capacity",
                                       "device",    "protocol",         "closed"};
static_assert(std::size(kCauseNames) == static_cast<size_t>(Code::kLast) + 1);

std::vector<std::string_view>& transport_names() {
  static std::vector<std::string_view> names{"host", "other"};
  return names;
}

template <class Names>
size_t index_or_last(const Names& names, std::string_view name) {
  return std::find(std::begin(names), std::end(names) - 1, name) - std::begin(names);
}

}  // namespace

void Counters::add_transport(std::string_view name) {
  auto& names = transport_names();
  if (names.size() < kMaxTransports && !std::count(names.begin(), names.end(), name))
    names.insert(names.begin(), name);
}

void Counters::Handoffs::ended(std::string_view ending) {
  open -= 1;
  endings[index_or_last(kEndingNames, ending)] += 1;
}

void Counters::moved(Role role, const Event& outcome) {
  Moved& moved = moved_[static_cast<int>(role)][index_or_last(transport_names(), outcome.transport)];
  moved.nbytes += outcome.nbytes;
  moved.seconds += outcome.seconds;
  moved.buckets[std::lower_bound(kBounds, std::end(kBounds), outcome.seconds) - kBounds] += 1;
}

std::vector<Counters::Reading> Counters::read() const {
  std::vector<Reading> readings;
  const auto add = [&](const char* name, std::vector<std::string> labels, const Counter<uint64_t>& counter) {
    readings.push_back({name, std::move(labels), {static_cast<double>(counter.get())}});
  };
  add("transfers_in_flight", {}, in_flight);
  for (size_t role = 0; role < kOwnRoles; ++role) {
    for (size_t transport = 0; transport < transport_names().size(); ++transport) {
      const Moved& moved = moved_[role][transport];
      Reading latency{"transfer_seconds", {kRoleNames[role], std::string(transport_names()[transport])}, {}};
      for (const auto& bucket : moved.buckets) latency.values.push_back(bucket.get());
      if (*std::max_element(latency.values.begin(), latency.values.end()) == 0) continue;
      latency.values.push_back(moved.seconds.get());
      add("transferred_bytes", latency.labels, moved.nbytes);
      readings.push_back(std::move(latency));
    }
  }
  for (size_t role = kOwnRoles; role < kRoles; ++role) {
    add("served_transfers", {kRoleNames[role]}, served_[role - kOwnRoles].count);
    add("served_bytes", {kRoleNames[role]}, served_[role - kOwnRoles].nbytes);
  }
  for (size_t role = 0; role < kRoles; ++role) {
    for (size_t cause = 0; cause < std::size(kCauseNames); ++cause) {
      if (failures_[role][cause].get() == 0) continue;
      add(role < kOwnRoles ? "transfer_failures" : "served_failures", {kRoleNames[role], kCauseNames[cause]},
          failures_[role][cause]);
    }
  }
  for (size_t kind = 0; kind < std::size(kKindNames); ++kind) {
    add("handoffs_open", {kKindNames[kind]}, handoffs[kind].open);
    add("blocks_held", {kKindNames[kind]}, handoffs[kind].blocks);
    for (size_t ending = 0; ending < std::size(kEndingNames); ++ending) {
      add("handoffs", {kKindNames[kind], std::string(kEndingNames[ending])}, handoffs[kind].endings[ending]);
    }
  }
  return readings;
}

}  // namespace kvflow
