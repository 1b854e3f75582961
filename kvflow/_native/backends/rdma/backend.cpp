// The `rdma` back end. Its handshake swaps the addresses of the two engines' ports.
#include "backends/backend.h"

#include <sstream>

#include "backends/rdma/rdma.h"

namespace kvflow {
namespace {

// `kvflow.RdmaOptions` has checked them.
RdmaOptions parse(const std::map<std::string, std::string>& given) {
  RdmaOptions options;
  for (const auto& [name, value] : given) {
    std::istringstream in(value);
    if (name == "gid_index") in >> options.gid_index;
    if (name == "mtu") in >> options.mtu;
    if (name == "traffic_class") in >> options.traffic_class;
    if (name == "service_level") in >> options.service_level;
    if (name == "pkey_index") in >> options.pkey_index;
    for (std::string device; name == "devices" && std::getline(in, device);)
      options.devices.push_back(device);
  }
  return options;
}

class RdmaEndpoint : public Endpoint {
 public:
  explicit RdmaEndpoint(Fabric& fabric) : fabric_(fabric) {}

  std::string conn_info() const override {
    std::vector<PortAddress> ports;
    for (const auto& nic : fabric_.nics()) ports.push_back(nic->initial_address);
    return std::string(Buffer().put_array(ports).view());
  }

  // Whether a path works is known only once the link is up and has dialed it.
  Coverage probe(Reader theirs) override {
    their_ports_ = theirs.get_array<PortAddress>();
    return Coverage::kSome;
  }

  std::shared_ptr<Mover> connect(Link& link, LinkSockets&) override {
    return std::make_shared<RdmaMover>(fabric_, link, std::move(their_ports_), link.router().two_sided());
  }

 private:
  Fabric& fabric_;
  std::vector<PortAddress> their_ports_;
};

class RdmaBackend : public Backend {
 public:
  explicit RdmaBackend(const Context& context)
      : fabric_(context.runtime, context.grants, Nic::find_all(parse(context.options))) {}

  std::unique_ptr<Endpoint> endpoint() override { return std::make_unique<RdmaEndpoint>(fabric_); }
  void register_memory(const Grant& grant) override { fabric_.granted(grant.memory().id); }
  void report(std::map<std::string, uint64_t>& stats) const override { fabric_.report(stats); }
  void stop() override { fabric_.stop(); }

 private:
  Fabric fabric_;
};

const BackendType kRdma{"rdma", "rdma", 30, BackendType::make<RdmaBackend>};

}  // namespace
}  // namespace kvflow
