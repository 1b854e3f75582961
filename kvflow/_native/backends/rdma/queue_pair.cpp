#include "backends/rdma/queue_pair.h"

#include <cmath>

#include "backends/rdma/port_state.h"
#include "core/segment.h"

namespace kvflow {

using namespace verbs;

namespace {

// Soft-RoCE takes 7 retries to mean for ever.
constexpr int kRetries = 6;

// Each try waits for 4.096 microseconds times two to this power. 0 would mean for ever.
uint8_t timeout_exponent(Seconds in_all) {
  return static_cast<uint8_t>(
      std::clamp(std::lround(std::log2(in_all / (kRetries + 1) / 4.096e-6)), 1L, 31L));
}

}  // namespace

void QueuePair::open() {
  check_wanted();
  const Library& lib = nic.lib;
  const bool reader = role_ == Role::kReader;
  const uint32_t depth = reader ? nic.depth : 1;
  conn_info_.port = confirm_address(nic, conn_info_.port);
  // After a failure every request completes, signalled or not, and a queue that overflows is dead.
  Cq* const cq =
      lib.ibv_create_cq(nic.context.get(), depth, this, nic.channel.get(), reader ? nic.next_vector() : 0);
  cq_ = owned(cq, lib.ibv_destroy_cq, "making a completion queue on " + nic.name);
  QpInitAttr attr{nullptr, cq, cq, nullptr, {depth, 1, reader ? nic.scatter : 1, 1, 0}, kReliableConnection,
                  0};
  qp_ = owned(lib.ibv_create_qp(nic.domain.get(), &attr), lib.ibv_destroy_qp,
              "making a queue pair on " + nic.name);
  conn_info_.number = qp_->qp_num;
  // Queue pair numbers are reused. A random first sequence number keeps an old connection's packets out.
  conn_info_.psn = random_word() >> 40;

  QpAttr init{};
  init.qp_state = kInit;
  init.port_num = nic.port;
  init.pkey_index = find_pkey_index(nic, conn_info_.port);
  init.qp_access_flags = reader ? 0 : kRemoteRead;
  modify(init, kSetState | kSetPartition | kSetPort | kSetAccess, "initialising a queue pair");
}

void QueuePair::connect(const ConnInfo& theirs) {
  check_wanted();
  QpAttr receive{};
  receive.qp_state = kReadyToReceive;
  receive.path_mtu = std::min(conn_info_.port.mtu, theirs.port.mtu);
  receive.dest_qp_num = theirs.number;
  receive.rq_psn = theirs.psn;
  receive.max_dest_rd_atomic = nic.reads_in;
  receive.min_rnr_timer = 12;
  receive.ah_attr = route_to(theirs.port);
  modify(receive, kSetState | kSetPath | kSetMtu | kSetPeer | kSetReceivePsn | kSetReadsIn | kSetRnrTimer,
         "finding a route to the peer's port");

  QpAttr send{};
  send.qp_state = kReadyToSend;
  send.sq_psn = conn_info_.psn;
  send.timeout = timeout_exponent(nic.options.retry_timeout);
  send.retry_cnt = kRetries;
  send.max_rd_atomic = std::min(nic.reads_out, theirs.port.reads_in);
  modify(send, kSetState | kSetTimeout | kSetRetries | kSetRnrRetries | kSetSendPsn | kSetReadsOut,
         "starting a queue pair");
}

void QueuePair::fail() {
  QpAttr error{};
  error.qp_state = kError;
  modify(error, kSetState, "stopping a queue pair");
}

void QueuePair::close() {
  qp_.reset();
  cq_.reset();
}

bool QueuePair::post(SendWr* chain) {
  SendWr* refused = nullptr;
  return nic.context->post_send(qp_.get(), chain, &refused) == 0;
}

void QueuePair::check_wanted() const {
  if (abandoned_) throw Failure(Code::kDevice, "the connection is no longer wanted");
}

AhAttr QueuePair::route_to(const PortAddress& theirs) const {
  const PortAddress& own = conn_info_.port;
  const bool abroad = !own.shares_subnet(theirs);
  AhAttr route{};
  route.port_num = nic.port;
  route.dlid = abroad && theirs.floating_lid() ? theirs.floating_lid() : theirs.lid;
  route.sl = static_cast<uint8_t>(nic.options.service_level);
  route.is_global = abroad || own.routed || theirs.routed;
  // With no flow label, each queue pair gets a UDP source port of its own, by which bonds and switches spread
  // them.
  route.grh = {theirs.gid, 0, own.gid_index, 64, static_cast<uint8_t>(nic.options.traffic_class)};
  return route;
}

void QueuePair::modify(QpAttr attr, int mask, const char* doing) {
  if ((errno = nic.lib.ibv_modify_qp(qp_.get(), &attr, mask))) {
    throw verbs_failure(doing + (" on " + nic.name));
  }
}

}  // namespace kvflow
