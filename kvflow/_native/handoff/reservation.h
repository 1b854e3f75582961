// A lease that ends when every head and token of every layer has arrived.
#pragma once

#include "handoff/ticket_lease.h"

namespace kvflow {

class Reservation : public TicketLease {
 public:
  Reservation(Runtime& runtime, Grants& grants, std::string key, const std::vector<Manifest>& wanted);

 private:
  struct Layer {
    uint64_t name = 0;
    uint64_t missing = 0;                            // The area that has yet to arrive.
    std::vector<std::pair<Box, uint32_t>> assigned;  // With each sender's `replica`.
  };
  struct Cache {
    uint64_t name;
    Box box;
    std::vector<Layer> layers;  // In the order of their names.
  };
  // A part of a layer that one sender is to deliver.
  struct Assignment {
    Layer* layer;
    Box box;
    uint32_t replica;
  };

  void accept(const TicketClaim& claim, ClaimAnswer& answer) override;
  void settled(const TicketClaim& claim) override;
  void end_if_complete() override;

  // False if other replicas already have all of it. Throws at any other overlap.
  static bool is_unassigned(const Assignment& wanted);

  std::string key_;
  std::vector<Cache> caches_;
  std::map<const TicketClaim*, std::vector<Assignment>> assignments_;
  size_t missing_layers_ = 0;
};

}  // namespace kvflow
