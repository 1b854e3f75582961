// An engine's leases by key, and the calls that peers make on them before, while and after they last.
#pragma once

#include "handoff/lease.h"
#include "handoff/remembered.h"

namespace kvflow {

class Leases {
 public:
  Leases(Runtime& runtime, Grants& grants) : runtime_(runtime), grants_(grants) {}

  // `wanted` is a reservation's cargo, and empty for an offer.
  std::shared_ptr<Lease> open(const std::string& key, std::vector<Lease::Part> parts, std::string_view wanted,
                              Seconds ttl, size_t gates);
  void gate_passed(const std::string& key, const Status& status);
  // Throws if it has ended.
  Lease& find(const std::string& key);
  void called(Link& link, uint64_t id, Call kind, Reader& body);
  void close(const Status& why);

  size_t count(Lease::Kind kind) const { return counts_[static_cast<int>(kind)]; }

 private:
  struct Early {
    Readers readers;
    Seconds renewed_until = 0;
  };

  void claim(Link& link, uint64_t id, const std::string& key, std::string_view terms);
  void waive(const std::string& key, Reader& body);
  void renew(const std::string& key, Seconds ttl);
  void park(const std::string& key, Claim& claim);
  void serve_parked(const std::string& key);
  void serve(const std::string& key, Claim& claim);
  Lease* live(const std::string& key);
  bool awaited(const std::string& key);
  Status lapse(const std::string& key);

  Runtime& runtime_;
  Grants& grants_;
  std::unordered_map<std::string, std::shared_ptr<Lease>> live_;
  std::multimap<std::string, Claim*> parked_;
  Remembered<Early> early_;
  Remembered<Lease::Epitaph> ended_;
  size_t counts_[2] = {};
};

}  // namespace kvflow
