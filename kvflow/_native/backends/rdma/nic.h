// One port of an RDMA device, whether it is up or not. Opening and closing it may block.
#pragma once

#include <algorithm>
#include <atomic>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "backends/rdma/verbs.h"
#include "core/clock.h"
#include "core/counted.h"
#include "core/fd.h"
#include "core/status.h"

namespace kvflow {

// `kvflow.RdmaOptions` describes them.
struct RdmaOptions {
  std::vector<std::string> devices;        // "name" or "name:port". Empty stands for all.
  std::map<std::string, int> gid_indexes;  // By such a name. The empty one stands for all.
  std::optional<int> pkey_index;
  int mtu = 0;
  int traffic_class = 0, service_level = 0;
  size_t queue_pairs = 2;
  Seconds retry_timeout = 0.5;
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
  Nic(const verbs::Library& lib, Owned<verbs::Context> context, std::string device, uint8_t port,
      const RdmaOptions& options);

  // Its attributes now. The state is 0 if the device has failed. It may block.
  verbs::PortAttr query_port() const;
  // What the options say for this port.
  std::optional<int> gid_index() const;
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
  int32_t numa_node = -1;
  uint64_t max_region_nbytes, max_read_nbytes;
  uint32_t depth, scatter;
  uint8_t reads_out, reads_in;

 private:
  mutable std::atomic<unsigned> vectors_given_;
  const ClosedAtFork descriptors_{{context->cmd_fd, context->async_fd, channel->fd}};
};

using Nics = std::vector<std::unique_ptr<Nic>>;

verbs::DeviceAttr query_device(const verbs::Library& lib, verbs::Context* context);

}  // namespace kvflow
