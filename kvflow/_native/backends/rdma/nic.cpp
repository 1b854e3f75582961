#include "backends/rdma/nic.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>

namespace kvflow {
namespace {

// Enough that the NIC has requests left while its thread refills the queue. More only lengthens a fence. How
// many READs are on the wire at once is a separate and lower limit, `reads_out`.
constexpr int kMaxDepth = 1024;
constexpr int kMaxScatter = 30;

}  // namespace

verbs::DeviceAttr query_device(const verbs::Library& lib, verbs::Context* context) {
  verbs::DeviceAttr attr{};
  if ((errno = lib.ibv_query_device(context, &attr))) {
    throw verbs_failure("querying an RDMA device");
  }
  return attr;
}

Failure verbs_failure(const std::string& doing) {
  const bool short_of_memory = errno == ENOMEM || errno == EPERM;
  Failure failure = system_failure(short_of_memory ? Code::kCapacity : Code::kDevice, doing.c_str());
  if (rlimit limit{};
      short_of_memory && getrlimit(RLIMIT_MEMLOCK, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY) {
    failure.status.text += "; the memlock limit of " + std::to_string(limit.rlim_cur >> 10) +
                           " KiB is too low, and each port counts (use `ulimit -l unlimited`, or `--ulimit "
                           "memlock=-1` for a container)";
  }
  return failure;
}

Nic::Nic(const verbs::Library& lib, Owned<verbs::Context> opened, std::string device_name, uint8_t port,
         const RdmaOptions& options)
    : lib(lib),
      device(std::move(device_name)),
      name(device + ":" + std::to_string(port)),
      port(port),
      options(options),
      context(std::move(opened)),
      domain(owned(lib.ibv_alloc_pd(context.get()), lib.ibv_dealloc_pd, "opening " + name)),
      channel(
          owned(lib.ibv_create_comp_channel(context.get()), lib.ibv_destroy_comp_channel, "opening " + name)),
      // Engines in other processes then start at other vectors.
      vectors_given_(getpid()) {
  const verbs::DeviceAttr attr = query_device(lib, context.get());
  if (attr.max_qp_rd_atom < 1 || attr.max_qp_init_rd_atom < 1)
    throw Failure(Code::kDevice, name + " has no RDMA READ");
  max_region_nbytes = attr.max_mr_size;
  max_read_nbytes = query_port().max_msg_sz;
  if (!max_read_nbytes) throw Failure(Code::kDevice, "port " + name + " cannot be queried");
  depth = std::min({kMaxDepth, attr.max_qp_wr, attr.max_cqe});
  scatter = std::clamp(std::min(attr.max_sge, attr.max_sge_rd), 1, kMaxScatter);
  reads_out = std::min(attr.max_qp_init_rd_atom, 128);
  reads_in = std::min(attr.max_qp_rd_atom, 128);
  std::ifstream("/sys/class/infiniband/" + device + "/device/numa_node") >> numa_node;
  for (const int fd : {channel->fd, context->async_fd}) fcntl(fd, F_SETFL, fcntl(fd, F_GETFL) | O_NONBLOCK);
}

verbs::PortAttr Nic::query_port() const {
  verbs::PortAttr attr{};
  return dead || lib.ibv_query_port(context.get(), port, &attr) ? verbs::PortAttr{} : attr;
}

std::optional<int> Nic::gid_index() const {
  for (const std::string& key : {name, device, std::string()}) {
    if (const auto found = options.gid_indexes.find(key); found != options.gid_indexes.end())
      return found->second;
  }
  return {};
}

}  // namespace kvflow
