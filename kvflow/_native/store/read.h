// Lends a client the values that are in memory, and starts to load those that lie on the disk alone.
//
// It does not wait for them all. The client copies what is ready while the disk goes on, and then asks again.
// So a batch may also be larger than the node's memory.
#pragma once

#include "store/visit.h"

namespace kvflow::store {

class Read final : public Visit {
 public:
  Read(Link& link, Node& node, Reader& in)
      : Visit(link, node),
        exporting_(in.get<uint8_t>()),
        wait_(get_seconds(in)),
        ttl_(get_seconds(in)),
        format_(in.get<uint64_t>()),
        keys_(get_keys(in)) {}

  bool exports() const override { return exporting_; }

 private:
  bool step(bool overdue) override;
  void finish() override;
  bool awaits_a_load();
  // Holds each key's entry, and gives it, or 0.
  std::vector<Id> find_all();
  // Gives whether a load is under way, or can be expected to start.
  bool start_loads(const std::vector<Id>& ids);
  void answer(const std::vector<Id>& ids, bool more_to_come);

  const bool exporting_;
  const Seconds wait_, ttl_;
  const uint64_t format_;
  const std::vector<Key> keys_;
  std::vector<Id> awaited_;
  bool gave_up_ = false;
};

}  // namespace kvflow::store
