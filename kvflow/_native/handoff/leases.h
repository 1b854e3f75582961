// An engine's leases by key, and the calls that peers make on them before, while and after they last.
#pragma once

#include "handoff/ticket_lease.h"
#include "handoff/ttl_cache.h"

namespace kvflow {

class Leases {
 public:
  Leases(Runtime& runtime, Grants& grants) : runtime_(runtime), grants_(grants) {}

  // A reservation has a manifest in `wanted` for each selection, and an offer has none.
  std::shared_ptr<TicketLease> open(const std::string& key, std::vector<TicketLease::Selection> selections,
                                    const std::vector<Manifest>& wanted, Seconds ttl, size_t events);
  void event_reached(const std::string& key, const Status& status);
  // Throws if it has ended.
  TicketLease& find(const std::string& key);
  void called(Link& link, uint64_t id, Call kind, Reader& body);
  void close(const Status& why);

  size_t count(LeaseKind kind) const {
    return runtime_.counters->handoffs[static_cast<int>(kind)].open.get();
  }

 private:
  // What peers said about a key before its lease was opened.
  struct Early {
    Readers readers;
    Seconds renewed_until = 0;
  };

  void claim(Link& link, uint64_t id, ClaimRequest request);
  void arrived(Link& link, uint64_t claim_id);
  void waive(Reader& body);
  void renew(Reader& body);
  void park(TicketClaim& claim);
  void serve_parked(const std::string& key);
  void serve(TicketClaim& claim);
  TicketLease* live(const std::string& key);
  // Whether a lease may yet be opened under this key.
  bool awaited(const std::string& key);
  Status why_gone(const std::string& key);

  Runtime& runtime_;
  Grants& grants_;
  std::unordered_map<std::string, std::shared_ptr<TicketLease>> live_;
  std::multimap<std::string, TicketClaim*> parked_;  // Claims that wait for their lease, or its streams.
  TtlCache<Early> early_;
  TtlCache<TicketLease::Tombstone> ended_;
};

}  // namespace kvflow
