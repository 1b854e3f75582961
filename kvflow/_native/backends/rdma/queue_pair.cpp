#include "backends/rdma/queue_pair.h"

#include "core/segment.h"

namespace kvflow {

using namespace verbs;

void QueuePair::open() {
  const Library& lib = library();
  const bool reader = role_ == Role::kReader;
  const uint32_t depth = reader ? nic.depth : 1;
  conn_info_.port = nic.query_address();
  // After a failure every request completes, signalled or not, and a queue that overflows is dead.
  Cq* const cq =
      lib.ibv_create_cq(nic.context.get(), depth, reinterpret_cast<void*>(tag), nic.channel.get(), 0);
  completions_ = owned(cq, lib.ibv_destroy_cq, "making a completion queue on " + nic.name);
  QpInitAttr attr{nullptr, cq, cq, nullptr, {depth, 1, reader ? nic.scatter : 1, 1, 0}, kReliableConnection,
                  0};
  queues_ = owned(lib.ibv_create_qp(nic.domain.get(), &attr), lib.ibv_destroy_qp,
                  "making a queue pair on " + nic.name);
  conn_info_.number = queues_->qp_num;
  // A number can be reused, and an old connection's packets must not pass for this one's.
  conn_info_.psn = random_word() >> 40;

  QpAttr init{};
  init.qp_state = kInit;
  init.port_num = nic.port;
  init.qp_access_flags = reader ? 0 : kRemoteRead;
  change(init, kSetState | kSetPartition | kSetPort | kSetAccess, "initialising a queue pair");
}

void QueuePair::connect(const ConnInfo& theirs) {
  QpAttr receive{};
  receive.qp_state = kReadyToReceive;
  receive.path_mtu = std::min(conn_info_.port.mtu, theirs.port.mtu);
  receive.dest_qp_num = theirs.number;
  receive.rq_psn = theirs.psn;
  receive.max_dest_rd_atomic = nic.reads_in;
  receive.min_rnr_timer = 12;
  AhAttr& path = receive.ah_attr;
  path.port_num = nic.port;
  path.dlid = theirs.port.lid;
  path.sl = static_cast<uint8_t>(nic.options.service_level);
  path.is_global = conn_info_.port.routed || theirs.port.routed;
  path.grh = {theirs.port.gid, 0, conn_info_.port.gid_index, 64,
              static_cast<uint8_t>(nic.options.traffic_class)};
  change(receive, kSetState | kSetPath | kSetMtu | kSetPeer | kSetReceivePsn | kSetReadsIn | kSetRnrTimer,
         "finding a route to the peer's port");

  QpAttr send{};
  send.qp_state = kReadyToSend;
  send.sq_psn = conn_info_.psn;
  // About half a second in all. Soft-RoCE takes 7 retries to mean for ever.
  send.timeout = 14;
  send.retry_cnt = 6;
  send.max_rd_atomic = std::min(nic.reads_out, theirs.port.reads_in);
  change(send, kSetState | kSetTimeout | kSetRetries | kSetRnrRetries | kSetSendPsn | kSetReadsOut,
         "starting a queue pair");
}

void QueuePair::fail() {
  QpAttr error{};
  error.qp_state = kError;
  change(error, kSetState, "stopping a queue pair");
}

void QueuePair::close() {
  queues_.reset();
  completions_.reset();
}

bool QueuePair::post(SendWr* chain) {
  SendWr* refused = nullptr;
  return nic.context->post_send(queues_.get(), chain, &refused) == 0;
}

void QueuePair::change(QpAttr change, int mask, const char* doing) {
  if ((errno = library().ibv_modify_qp(queues_.get(), &change, mask))) {
    throw verbs_failure(doing + (" on " + nic.name));
  }
}

}  // namespace kvflow
