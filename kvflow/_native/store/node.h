// A member's share of the store, as its engine serves it. It answers on the reactor, with no help from
// Python.
//
// Clients move the bytes themselves, under a lease on the node's memory. docs/protocol.md has the calls.
#pragma once

#include <set>

#include "core/link.h"
#include "store/storage.h"

namespace kvflow::store {

// Mirrors store/wire.py.
enum class Verb : uint8_t {
  // These may have to wait, so each is a `Visit`.
  kLookUp,
  kRead,
  kWrite,
  kRemove,
  kFlush,
  kCommit,
  // These are answered at once.
  kDescribe,
  kLeased,
  kLabels,
  kScan,
  kList,
  kKnown,
  kUnheard,
  kApply,
  kClear,
  kSupersede,
  kSetState,
  // For drafts. The first is a `Visit`.
  kReserve,
  kSettle,
  kSpoil,
};

class Visit;

class Node : public std::enable_shared_from_this<Node>, Counted {
 public:
  // What its member tells it about the fleet.
  struct State {
    bool lists(uint64_t name) const { return std::binary_search(listed.begin(), listed.end(), name); }

    uint8_t paused = false;        // It may have missed removals, so only those are answered.
    uint8_t leaving = false;       // It takes no more values.
    Seconds absence_until = 0;     // Until then, a node with a disk counts as away.
    std::vector<uint64_t> listed;  // The names of the nodes, in order.
  };

  // A value that is being written in ranges.
  struct Draft {
    uint32_t writers = 0;
    bool spoiled = false;  // A part of it will not arrive.
    bool torn = false;     // Wrong bytes may have arrived.
  };

  // `memory` is the grant of the storage's memory.
  Node(Runtime& runtime, Grants& grants, std::shared_ptr<Storage> storage, uint64_t memory);

  void start();
  // Ends every visit. From here on, only peers' transfers that are being stopped touch the memory.
  void stop();

  void called(Link& link, uint64_t id, Reader& body);
  // For a verb that is answered at once.
  std::string answer(Verb verb, Reader& body);
  std::map<std::string, uint64_t> stats() const;

  // The rest is for its visits.

  // Has waiting visits try again, and the disk take what there is to write, once this call has unwound.
  void changed();
  void ended(Visit& visit);
  // Stops copies to other nodes, since one of them may hold a value that has been removed.
  void stop_exports();
  // A client has given up on a load.
  void disk_was_slow();

  Runtime& runtime;
  Grants& grants;
  const std::shared_ptr<Storage> storage;
  const uint64_t memory;
  State state;
  std::map<Id, Draft> drafts;
  uint64_t synced = 0, certain = 0;  // As the disk last said.
  struct Lookups {
    uint64_t hits = 0, misses = 0;
  } looked_up, read;

 private:
  std::shared_ptr<Visit> visit_for(Verb verb, Link& link, Reader& body);
  void advance();
  void take_news();
  void warn(const std::string& text);

  std::set<std::shared_ptr<Visit>> visits_, waiting_;
  Timer more_writes_;
  bool advancing_ = false, stopped_ = false;
  uint64_t disk_timeouts_ = 0;
  Seconds last_disk_timeout_ = -kNever;
};

}  // namespace kvflow::store
