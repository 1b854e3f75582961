#include "backends/rdma/nic.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <fstream>

namespace kvflow {
namespace {

// Enough that the NIC has requests left while its thread refills the queue. More only lengthens a fence. How
// many READs are on the wire at once is a separate and lower limit, `reads_out`.
constexpr int kMaxDepth = 1024;
constexpr int kMaxScatter = 30;

Failure unusable(const std::string& why) { return Failure(Code::kDevice, why); }

bool is_ipv4(const verbs::Gid& gid) {
  constexpr uint8_t kPrefix[12] = {0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff};
  return std::memcmp(gid.raw, kPrefix, sizeof kPrefix) == 0;
}

int gid_rank(const verbs::GidEntry& entry) {
  const bool link_local = entry.gid.raw[0] == 0xfe && entry.gid.raw[1] == 0x80;
  return 4 * (entry.gid_type == verbs::kRoceV2) + 2 * is_ipv4(entry.gid) + !link_local;
}

Owned<verbs::Context> open(const verbs::Library& lib, verbs::Device* device, const std::string& name) {
  return owned(lib.ibv_open_device(device), lib.ibv_close_device, "opening " + name);
}

verbs::DeviceAttr query_device(const verbs::Library& lib, verbs::Context* context) {
  verbs::DeviceAttr attr{};
  if ((errno = lib.ibv_query_device(context, &attr))) {
    throw verbs_failure("querying an RDMA device");
  }
  return attr;
}

}  // namespace

int PortAddress::affinity(const PortAddress& other) const {
  if (ethernet != other.ethernet || is_ipv4(gid) != is_ipv4(other.gid)) return -1;
  const uint8_t* const subnet_end = gid.raw + (is_ipv4(gid) ? 15 : 8);
  return static_cast<int>(std::mismatch(gid.raw, subnet_end, other.gid.raw).first - gid.raw);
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

std::vector<std::unique_ptr<Nic>> Nic::find_all(const RdmaOptions& options, const verbs::Library& lib) {
  int count = 0;
  const std::unique_ptr<verbs::Device*, void (*)(verbs::Device**)> devices(lib.ibv_get_device_list(&count),
                                                                           lib.ibv_free_device_list);
  if (!devices || count == 0)
    throw unusable("there is no RDMA device; see `ibv_devices`, and /dev/infiniband");
  const auto names = [](const std::string& choice, const std::string& device) {
    return choice == device || choice.rfind(device + ":", 0) == 0;
  };
  const auto& chosen = options.devices;
  std::vector<std::unique_ptr<Nic>> nics;
  std::string present, faults;
  const auto note = [&](const Status& status) { faults += status.ok() ? "" : "; " + status.text; };
  for (int i = 0; i < count; ++i) {
    verbs::Device* const device = devices.get()[i];
    const std::string name = lib.ibv_get_device_name(device);
    present += (i ? ", " : "") + name;
    if (!chosen.empty() &&
        std::none_of(chosen.begin(), chosen.end(), [&](auto& c) { return names(c, name); }))
      continue;
    int ports = 0;
    note(attempt([&] { ports = query_device(lib, open(lib, device, name).get()).phys_port_cnt; }));
    for (int port = 1; port <= ports; ++port) {
      const auto names_port = [&](auto& choice) {
        return choice == name || choice == name + ":" + std::to_string(port);
      };
      if (!chosen.empty() && std::none_of(chosen.begin(), chosen.end(), names_port)) continue;
      note(attempt(
          [&] { nics.push_back(std::make_unique<Nic>(lib, open(lib, device, name), name, port, options)); }));
    }
  }
  for (const std::string& choice : chosen) {
    if (std::none_of(nics.begin(), nics.end(),
                     [&](auto& nic) { return choice == nic->device || choice == nic->name; })) {
      throw unusable("RDMA device " + choice + " cannot be used; this host has " + present + faults);
    }
  }
  if (nics.empty()) throw unusable("no RDMA port can be used" + faults);
  return nics;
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
  if (attr.max_qp_rd_atom < 1 || attr.max_qp_init_rd_atom < 1) throw unusable(name + " has no RDMA READ");
  max_region_nbytes = attr.max_mr_size;
  const verbs::PortAttr port_attr = query_port();
  if (options.pkey_index && options.pkey_index >= port_attr.pkey_tbl_len)
    throw unusable("port " + name + " has no partition key " + std::to_string(options.pkey_index));
  max_read_nbytes = port_attr.max_msg_sz;
  depth = std::min({kMaxDepth, attr.max_qp_wr, attr.max_cqe});
  scatter = std::clamp(std::min(attr.max_sge, attr.max_sge_rd), 1, kMaxScatter);
  reads_out = std::min(attr.max_qp_init_rd_atom, 128);
  reads_in = std::min(attr.max_qp_rd_atom, 128);
  std::ifstream("/sys/class/infiniband/" + device + "/device/numa_node") >> initial_address.numa_node;
  initial_address = query_address();
  for (const int fd : {channel->fd, context->async_fd}) fcntl(fd, F_SETFL, fcntl(fd, F_GETFL) | O_NONBLOCK);
}

verbs::PortAttr Nic::query_port() const {
  verbs::PortAttr attr{};
  if (dead || lib.ibv_query_port(context.get(), port, &attr) || attr.state != verbs::kPortActive) {
    throw unusable("port " + name + " is down");
  }
  return attr;
}

verbs::GidEntry Nic::choose_gid(const verbs::PortAttr& attr) const {
  const bool fixed = options.gid_index >= 0 || attr.link_layer != verbs::kEthernet;
  const int first = std::max(options.gid_index, 0), end = fixed ? first + 1 : std::min(attr.gid_tbl_len, 256);
  verbs::GidEntry best{}, entry;
  int best_rank = -1;
  for (int index = first; index < end; ++index) {
    if (lib._ibv_query_gid_ex(context.get(), port, index, &entry, 0, sizeof entry)) continue;
    if (gid_rank(entry) > best_rank) best_rank = gid_rank(best = entry);
  }
  if (best_rank < 0)
    throw unusable("port " + name + " has no GID" + (fixed ? " " + std::to_string(first) : ""));
  return best;
}

PortAddress Nic::query_address() const {
  const verbs::PortAttr attr = query_port();
  const verbs::GidEntry gid = choose_gid(attr);
  PortAddress here;
  here.gid = gid.gid;
  here.gid_index = static_cast<uint8_t>(gid.gid_index);
  here.numa_node = initial_address.numa_node;
  here.lid = attr.lid;
  here.ethernet = attr.link_layer == verbs::kEthernet;
  here.routed = here.ethernet || (attr.flags & verbs::kGrhRequired);
  here.reads_in = reads_in;
  const int wanted = options.mtu ? verbs::kMtu256 + __builtin_ctz(options.mtu / 256) : attr.active_mtu;
  here.mtu = static_cast<uint8_t>(std::min(wanted, attr.active_mtu));
  return here;
}

}  // namespace kvflow
