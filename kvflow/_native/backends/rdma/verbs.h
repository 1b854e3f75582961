// As much of libibverbs' binary interface as kvflow uses. The library is opened at run time.
//
// A test compares each declaration with the library's header, under the name in its comment. A struct marked
// "start of" is only ever allocated by the library, and fields that begin with "unused" are not compared.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

namespace kvflow::verbs {

constexpr int kPortActive = 4;           // IBV_PORT_ACTIVE
constexpr int kEthernet = 2;             // IBV_LINK_LAYER_ETHERNET
constexpr int kGrhRequired = 1;          // IBV_QPF_GRH_REQUIRED
constexpr int kRoceV2 = 2;               // IBV_GID_TYPE_ROCE_V2
constexpr int kMtu256 = 1;               // IBV_MTU_256
constexpr int kForkUnsafe = 0;           // IBV_FORK_DISABLED
constexpr int kLocalWrite = 1;           // IBV_ACCESS_LOCAL_WRITE
constexpr int kRemoteRead = 4;           // IBV_ACCESS_REMOTE_READ
constexpr int kRelaxedOrder = 1 << 20;   // IBV_ACCESS_RELAXED_ORDERING
constexpr int kReliableConnection = 2;   // IBV_QPT_RC
constexpr int kInit = 1;                 // IBV_QPS_INIT
constexpr int kReadyToReceive = 2;       // IBV_QPS_RTR
constexpr int kReadyToSend = 3;          // IBV_QPS_RTS
constexpr int kError = 6;                // IBV_QPS_ERR
constexpr int kSetState = 1 << 0;        // IBV_QP_STATE
constexpr int kSetAccess = 1 << 3;       // IBV_QP_ACCESS_FLAGS
constexpr int kSetPartition = 1 << 4;    // IBV_QP_PKEY_INDEX
constexpr int kSetPort = 1 << 5;         // IBV_QP_PORT
constexpr int kSetPath = 1 << 7;         // IBV_QP_AV
constexpr int kSetMtu = 1 << 8;          // IBV_QP_PATH_MTU
constexpr int kSetTimeout = 1 << 9;      // IBV_QP_TIMEOUT
constexpr int kSetRetries = 1 << 10;     // IBV_QP_RETRY_CNT
constexpr int kSetRnrRetries = 1 << 11;  // IBV_QP_RNR_RETRY
constexpr int kSetReceivePsn = 1 << 12;  // IBV_QP_RQ_PSN
constexpr int kSetReadsOut = 1 << 13;    // IBV_QP_MAX_QP_RD_ATOMIC
constexpr int kSetRnrTimer = 1 << 15;    // IBV_QP_MIN_RNR_TIMER
constexpr int kSetSendPsn = 1 << 16;     // IBV_QP_SQ_PSN
constexpr int kSetReadsIn = 1 << 17;     // IBV_QP_MAX_DEST_RD_ATOMIC
constexpr int kSetPeer = 1 << 20;        // IBV_QP_DEST_QPN
constexpr int kRead = 4;                 // IBV_WR_RDMA_READ
constexpr int kSignalled = 2;            // IBV_SEND_SIGNALED
constexpr int kSuccess = 0;              // IBV_WC_SUCCESS
constexpr int kFlushed = 5;              // IBV_WC_WR_FLUSH_ERR
constexpr int kAccessRefused = 10;       // IBV_WC_REM_ACCESS_ERR
constexpr int kDeviceFatal = 8;          // IBV_EVENT_DEVICE_FATAL
constexpr int kPortUp = 9;               // IBV_EVENT_PORT_ACTIVE
constexpr int kPortDown = 10;            // IBV_EVENT_PORT_ERR
constexpr int kLidChanged = 11;          // IBV_EVENT_LID_CHANGE
constexpr int kPkeyChanged = 12;         // IBV_EVENT_PKEY_CHANGE
constexpr int kGidChanged = 18;          // IBV_EVENT_GID_CHANGE

struct Device;
struct Pd;
struct Cq;

struct Gid {  // ibv_gid
  alignas(8) uint8_t raw[16];
};

struct GidEntry {  // ibv_gid_entry
  Gid gid;
  uint32_t gid_index, port_num, gid_type, ndev_ifindex;
};

struct DeviceAttr {  // ibv_device_attr
  char unused1[80];
  uint64_t max_mr_size;
  char unused2[24];
  int max_qp_wr;
  unsigned device_cap_flags;
  int max_sge, max_sge_rd, max_cq, max_cqe, max_mr, max_pd;
  int max_qp_rd_atom, max_ee_rd_atom, max_res_rd_atom, max_qp_init_rd_atom;
  char unused3[67];
  uint8_t phys_port_cnt;
};

struct PortAttr {  // start of ibv_port_attr
  int state, max_mtu, active_mtu, gid_tbl_len;
  uint32_t port_cap_flags, max_msg_sz;
  char unused1[8];
  uint16_t pkey_tbl_len, lid;
  char unused2[10];
  uint8_t link_layer, flags;
  char unused_room_to_grow[80];
};

struct GlobalRoute {  // ibv_global_route
  Gid dgid;
  uint32_t flow_label;
  uint8_t sgid_index, hop_limit, traffic_class;
};

struct AhAttr {  // ibv_ah_attr
  GlobalRoute grh;
  uint16_t dlid;
  uint8_t sl, src_path_bits, static_rate, is_global, port_num;
};

struct QpCap {  // ibv_qp_cap
  uint32_t max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline_data;
};

struct QpInitAttr {  // ibv_qp_init_attr
  void* qp_context;
  Cq *send_cq, *recv_cq;
  void* srq;
  QpCap cap;
  int qp_type, sq_sig_all;
};

struct QpAttr {  // ibv_qp_attr
  int qp_state, cur_qp_state, path_mtu, path_mig_state;
  uint32_t qkey, rq_psn, sq_psn, dest_qp_num, qp_access_flags;
  QpCap cap;
  AhAttr ah_attr, alt_ah_attr;
  uint16_t pkey_index, alt_pkey_index;
  uint8_t en_sqd_async_notify, sq_draining, max_rd_atomic, max_dest_rd_atomic, min_rnr_timer, port_num;
  uint8_t timeout, retry_cnt, rnr_retry, alt_port_num, alt_timeout;
  uint32_t rate_limit;
};

struct Qp {  // start of ibv_qp
  void* unused1[6];
  uint32_t handle, qp_num;
};

struct Mr {  // start of ibv_mr
  void* unused1[4];
  uint32_t handle, lkey, rkey;
};

struct Sge {  // ibv_sge
  uint64_t addr;
  uint32_t length, lkey;
};

struct SendWr {  // ibv_send_wr
  uint64_t wr_id;
  SendWr* next;
  Sge* sg_list;
  int num_sge, opcode;
  unsigned send_flags;
  uint32_t imm_data;
  uint64_t remote_addr;  // wr.rdma.remote_addr
  uint32_t rkey;         // wr.rdma.rkey
  char unused1[76];
};

struct Completion {  // ibv_wc
  uint64_t wr_id;
  int status;
  char unused1[36];
};

struct CompChannel {  // start of ibv_comp_channel
  void* context;
  int fd;
};

struct AsyncEvent {  // ibv_async_event
  int port_num;      // element.port_num
  int unused1;
  int event_type;
  int unused2;
};

// The data path is not exported: the library's header calls through this table.
struct Context {  // start of ibv_context
  void* unused1[12];
  int (*poll_cq)(Cq*, int, Completion*);  // ops.poll_cq
  int (*req_notify_cq)(Cq*, int);         // ops.req_notify_cq
  void* unused2[12];
  int (*post_send)(Qp*, SendWr*, SendWr**);  // ops.post_send
  void* unused3[6];
  int cmd_fd, async_fd, num_comp_vectors;
};

#define KVFLOW_VERBS(X)                                                                \
  X(ibv_get_device_list, Device**(int*))                                               \
  X(ibv_free_device_list, void(Device**))                                              \
  X(ibv_get_device_name, const char*(Device*))                                         \
  X(ibv_open_device, Context*(Device*))                                                \
  X(ibv_close_device, int(Context*))                                                   \
  X(ibv_query_device, int(Context*, DeviceAttr*))                                      \
  X(ibv_query_port, int(Context*, uint8_t, PortAttr*))                                 \
  X(_ibv_query_gid_ex, int(Context*, uint32_t, uint32_t, GidEntry*, uint32_t, size_t)) \
  X(ibv_query_pkey, int(Context*, uint8_t, int, uint16_t*))                            \
  X(ibv_get_async_event, int(Context*, AsyncEvent*))                                   \
  X(ibv_ack_async_event, void(AsyncEvent*))                                            \
  X(ibv_alloc_pd, Pd*(Context*))                                                       \
  X(ibv_dealloc_pd, int(Pd*))                                                          \
  X(ibv_reg_mr_iova2, Mr*(Pd*, void*, size_t, uint64_t, unsigned))                     \
  X(ibv_dereg_mr, int(Mr*))                                                            \
  X(ibv_create_comp_channel, CompChannel*(Context*))                                   \
  X(ibv_destroy_comp_channel, int(CompChannel*))                                       \
  X(ibv_create_cq, Cq*(Context*, int, void*, CompChannel*, int))                       \
  X(ibv_destroy_cq, int(Cq*))                                                          \
  X(ibv_get_cq_event, int(CompChannel*, Cq**, void**))                                 \
  X(ibv_ack_cq_events, void(Cq*, unsigned))                                            \
  X(ibv_create_qp, Qp*(Pd*, QpInitAttr*))                                              \
  X(ibv_modify_qp, int(Qp*, QpAttr*, int))                                             \
  X(ibv_destroy_qp, int(Qp*))                                                          \
  X(ibv_wc_status_str, const char*(int))                                               \
  X(ibv_fork_init, int())                                                              \
  X(ibv_is_fork_initialized, int())

struct Library {
#define KVFLOW_FIELD(name, signature) std::add_pointer_t<signature> name;
  KVFLOW_VERBS(KVFLOW_FIELD)
#undef KVFLOW_FIELD
};

// Opens the library on first use, and throws what is missing.
const Library& library();

}  // namespace kvflow::verbs
