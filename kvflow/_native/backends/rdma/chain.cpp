#include "backends/rdma/chain.h"

namespace kvflow {

uint32_t Chain::build(KeyedCursor* src, KeyedCursor* dst, uint64_t& left, Limits limits) {
  uint32_t count = 0;
  verbs::Sge* entry = scatter_;
  const auto open_request = [&](const char* from, uint32_t key) {
    verbs::SendWr& request = requests_[count++];
    request.wr_id = 0;
    request.next = &request + 1;
    request.sg_list = entry;
    request.num_sge = 0;
    request.opcode = verbs::kRead;
    request.send_flags = 0;
    request.remote_addr = reinterpret_cast<uint64_t>(from);
    request.rkey = key;
    return &request;
  };
  if (left == 0) open_request(nullptr, 0);
  const uint32_t max_requests = std::min(limits.requests, kMaxRequests);
  while (left > 0 && count < max_requests && entry + limits.scatter <= scatter_ + kMaxScatter) {
    // A READ has one source run, which a scatter list spreads over the destination's.
    const Run from = src->next(std::min(left, limits.read_nbytes));
    verbs::SendWr* const request = open_request(from.at, src->key(from.at));
    size_t wanted = from.nbytes;
    while (wanted > 0 && request->num_sge < static_cast<int>(limits.scatter)) {
      const Run to = dst->cursor.next(wanted);
      *entry++ = {reinterpret_cast<uint64_t>(to.at), static_cast<uint32_t>(to.nbytes), dst->key(to.at)};
      ++request->num_sge;
      wanted -= to.nbytes;
    }
    src->rest = {from.at + from.nbytes - wanted, wanted};
    left -= from.nbytes - wanted;
  }
  verbs::SendWr& last = requests_[count - 1];
  last.wr_id = kLast;
  last.next = nullptr;
  last.send_flags = verbs::kSignalled;
  return count;
}

}  // namespace kvflow
