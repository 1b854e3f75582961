// Converts the runs of two plans into a chain of READ requests, to be posted with one doorbell.
#pragma once

#include "backends/rdma/keys.h"
#include "backends/rdma/verbs.h"
#include "core/cursor.h"

namespace kvflow {

// One side of a slice that is being read: its runs, and the key of each on one NIC.
struct KeyedCursor {
  Cursor cursor;
  const Keys* keys;
  size_t nic;
  size_t last_range = 0;
  Run rest{nullptr, 0};  // The end of the last run, if it did not fit in its READ's scatter list.

  Run next(size_t limit) { return rest.nbytes ? std::exchange(rest, {}) : cursor.next(limit); }

  uint32_t key(const char* at) { return keys->find(reinterpret_cast<uint64_t>(at), nic, last_range); }
};

class Chain {
 public:
  static constexpr uint32_t kMaxRequests = 256;
  // Marks the one request of a chain that is signalled.
  static constexpr uint64_t kLast = 1;

  struct Limits {
    uint32_t requests, scatter;
    uint64_t read_nbytes;
  };

  // Builds requests for as many of the `left` bytes as the limits allow, subtracts those, and returns the
  // number of requests. If `left` is 0 it builds one empty READ, which needs no cursor or key.
  uint32_t build(KeyedCursor* src, KeyedCursor* dst, uint64_t& left, Limits limits);

  verbs::SendWr* first() { return requests_; }

 private:
  static constexpr uint32_t kMaxScatter = 2048;

  verbs::SendWr requests_[kMaxRequests] = {};
  verbs::Sge scatter_[kMaxScatter];
};

}  // namespace kvflow
