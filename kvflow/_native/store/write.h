// Reserves room for a client's values, and makes them visible once it has written and committed them.
#pragma once

#include "store/visit.h"

namespace kvflow::store {

class Write final : public Visit {
 public:
  Write(Link& link, Node& node, Reader& in);

  // Answers call `id` once nothing can write to the room any more.
  static void commit(Link& link, uint64_t id, Reader& body);

 private:
  bool step(bool overdue) override;
  void finish() override;
  bool overlaps_another() const;
  bool is_welcome() const;
  void admit();
  // For a value that is there already.
  WriteResult keep(Id id, size_t row);
  void publish(size_t row);
  void settle_ranks();
  // The highest rank that a value may get.
  Tick ceiling(size_t row) const { return ranks_[row] == kTopRank ? kAnyRank : started_ + ranks_[row]; }

  const uint64_t sender_;  // The name of the node that the values are copied from, with their ranks; or 0.
  const bool copying_ = sender_ != 0;
  const Seconds wait_, ttl_;
  const std::shared_ptr<const Format> format_;
  const std::vector<Key> keys_;
  const Column<uint64_t> sizes_;
  const Column<Seconds> pins_;
  const Column<int32_t> ranks_;
  const Column<uint8_t> replicas_;
  const Column<uint64_t> stamps_;
  std::vector<std::string> labels_;  // For each key, or none.

  Tick started_ = 0;
  std::vector<Id> ids_;  // For each key, what is held for it, or 0.
  std::vector<WriteResult> results_;
  std::optional<uint64_t> commit_call_;
};

}  // namespace kvflow::store
