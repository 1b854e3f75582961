// One active port of an RDMA device. Opening, closing and querying it may block.
#pragma once

#include <algorithm>
#include <atomic>
#include <memory>
#include <string>
#include <vector>

#include "backends/rdma/verbs.h"
#include "core/counted.h"
#include "core/fd.h"
#include "core/status.h"

namespace kvflow {

struct RdmaOptions {
  std::vector<std::string> devices;  // "name" or "name:port". Empty stands for all.
  int gid_index = -1;
  int mtu = 0;
  int traffic_class = 0, service_level = 0, pkey_index = 0;
};

// What a peer needs to know about a port.
struct PortAddress {
  verbs::Gid gid{};
  int32_t numa_node = -1;
  uint16_t lid = 0;
  uint8_t gid_index = 0, mtu = 0;
  uint8_t ethernet = 0, routed = 0;
  uint8_t reads_in = 0;
  uint8_t padding[5] = {};

  // How likely two ports are to share a switch: more is better, and below 0 they cannot connect.
  int affinity(const PortAddress& other) const;
};

template <class T>
using Owned = std::unique_ptr<T, int (*)(T*)>;

// The failure that errno describes. It names the memlock limit if that may be the cause.
Failure verbs_failure(const std::string& doing);

template <class T>
Owned<T> owned(T* made, int (*destroy)(T*), const std::string& doing) {
  if (!made) throw verbs_failure(doing);
  return {made, destroy};
}

// Only its atomics change after the constructor, so any thread may use it.
class Nic : Counted {
 public:
  // Throws if no port is usable, or if one that `options` names is not.
  static std::vector<std::unique_ptr<Nic>> find_all(const RdmaOptions& options,
                                                    const verbs::Library& lib = verbs::library());

  Nic(const verbs::Library& lib, Owned<verbs::Context> context, std::string device, uint8_t port,
      const RdmaOptions& options);

  // The address now, which may differ from `initial_address`. Throws if the port is down.
  PortAddress query_address() const;
  // The completion vector for a new queue. They are used in rotation, to spread interrupts over cores.
  int next_vector() const { return vectors_given_++ % std::max(context->num_comp_vectors, 1); }

  const verbs::Library& lib;
  const std::string device, name;
  const uint8_t port;
  const RdmaOptions options;
  const Owned<verbs::Context> context;
  const Owned<verbs::Pd> domain;
  const Owned<verbs::CompChannel> channel;

  std::atomic<bool> dead{false};  // The device has failed, or was removed.
  PortAddress initial_address;
  uint64_t max_region_nbytes, max_read_nbytes;
  uint32_t depth, scatter;
  uint8_t reads_out, reads_in;

 private:
  mutable std::atomic<unsigned> vectors_given_;
  const ClosedAtFork descriptors_{{context->cmd_fd, context->async_fd, channel->fd}};

  verbs::PortAttr query_port() const;
  verbs::GidEntry choose_gid(const verbs::PortAttr& attr) const;
};

}  // namespace kvflow
