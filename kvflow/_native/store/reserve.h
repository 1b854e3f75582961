// Reserves room for values that a client writes in ranges, over many transfers, and then settles one by one.
//
// Until it is settled, such a value is a draft. Several clients may share one, and each write its own part.
#pragma once

#include "store/visit.h"

namespace kvflow::store {

class Reserve final : public Visit {
 public:
  Reserve(Link& link, Node& node, Reader& in);

  // The client has no transfer under way to the rows that it names, and has had none fail.
  static std::string settle(Link& link, Reader& body);
  // For each key, whether there is a draft. From now on, only a client that wrote all of it publishes it.
  static std::string spoil(Node& node, Reader& body);

 private:
  // How much of a draft one client has written. Mirrors store/wire.py.
  enum Verdict : uint8_t { kGivenUp, kPart, kWhole };

  bool step(bool overdue) override;
  void finish() override;
  WriteResult admit(size_t row);
  void tear(Id id);
  WriteResult leave(size_t row, Verdict verdict, uint64_t stamp);
  WriteResult publish(size_t row, uint64_t stamp);

  const bool shared_;
  const Seconds ttl_, pin_;
  const uint8_t replicas_;
  const std::vector<Key> keys_;
  const Column<uint64_t> sizes_;
  std::vector<std::string> labels_;

  std::vector<Id> ids_;  // For each key, the draft that is held for it, or 0.
};

}  // namespace kvflow::store
