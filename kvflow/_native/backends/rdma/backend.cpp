#include "backends/rdma/backend.h"

#include <sstream>

#include "backends/rdma/find_nics.h"
#include "backends/rdma/rdma.h"

namespace kvflow {
namespace {

// `kvflow.RdmaOptions` has checked them.
RdmaOptions parse(const std::map<std::string, std::string>& given) {
  RdmaOptions options;
  for (const auto& [name, value] : given) {
    std::istringstream in(value);
    in.imbue(std::locale::classic());
    if (name == "mtu") in >> options.mtu;
    if (name == "traffic_class") in >> options.traffic_class;
    if (name == "service_level") in >> options.service_level;
    if (name == "pkey_index") in >> options.pkey_index.emplace();
    if (name == "queue_pairs") in >> options.queue_pairs;
    if (name == "retry_timeout") in >> options.retry_timeout;
    for (std::string device; name == "devices" && std::getline(in, device);)
      options.devices.push_back(device);
    // Each line is an index, a space and a port's name, which may be empty.
    for (std::string line; name == "gid_index" && std::getline(in, line);)
      options.gid_indexes[line.substr(line.find(' ') + 1)] = std::stoi(line);
  }
  return options;
}

class RdmaEndpoint : public Endpoint {
 public:
  RdmaEndpoint(Fabric& fabric, bool required) : fabric_(fabric), required_(required) {
    Monitor::Lock lock(fabric.runtime.monitor);
    own_ = fabric.ports().addresses();
  }

  std::string conn_info() const override {
    Buffer out;
    own_.encode(out.put(static_cast<uint32_t>(own_.ports.size())));
    return std::string(out.put(static_cast<uint8_t>(required_)).view());
  }

  // Whether a path works is known only once the link is up and has dialed it. Many hosts have a card that was
  // never cabled, so a link waits for an end's first address only if one of the two requires RDMA.
  Coverage probe(Reader theirs) override {
    const auto port_count = theirs.get<uint32_t>();
    if (port_count > AddressBook::kMaxPorts) throw malformed("too many RDMA ports");
    theirs_ = AddressBook::decode(theirs, port_count);
    const bool required = theirs.get<uint8_t>() || required_;
    return required || (own_.has_address() && theirs_.has_address()) ? Coverage::kSome : Coverage::kNone;
  }

  std::shared_ptr<Mover> connect(Link& link, LinkSockets&) override {
    return std::make_shared<RdmaMover>(fabric_, RdmaPeer{link, std::move(theirs_)}, std::move(own_),
                                       link.router().two_sided());
  }

 private:
  Fabric& fabric_;
  const bool required_;
  AddressBook own_, theirs_;
};

class RdmaBackend : public Backend {
 public:
  RdmaBackend(const Context& context, Nics nics)
      : fabric_(context.runtime, context.grants, std::move(nics)),
        required_(context.options.count("required")) {}

  std::unique_ptr<Endpoint> endpoint() override { return std::make_unique<RdmaEndpoint>(fabric_, required_); }
  void register_memory(const Grant& grant) override { fabric_.granted(grant.memory().id); }
  void report(std::map<std::string, uint64_t>& stats) const override { fabric_.report(stats); }
  void stop() override { fabric_.stop(); }

 private:
  Fabric fabric_;
  const bool required_;
};

const BackendType kRdma{"rdma", "rdma", 30, [](const Backend::Context& context) {
                          return open_rdma_backend(context, verbs::library());
                        }};

}  // namespace

std::shared_ptr<Backend> open_rdma_backend(const Backend::Context& context, const verbs::Library& lib) {
  // On older kernels a fork moves the parent off its registered pages, and READs then succeed with stale
  // bytes. The guard must be set before any device is opened, but matters only if there is one.
  const bool fork_safe = lib.ibv_is_fork_initialized() != verbs::kForkUnsafe || lib.ibv_fork_init() == 0;
  Nics nics = find_nics(lib, parse(context.options));
  if (fork_safe) return std::make_shared<RdmaBackend>(context, std::move(nics));
  const Status unsafe{
      Code::kDevice,
      "RDMA is not used: this kernel needs ibv_fork_init, which failed, as it does once another "
      "library has used RDMA; start the process with RDMAV_FORK_SAFE=1"};
  context.runtime.events.post(Event::Kind::kWarned, 0, 0, {}, unsafe);
  throw Failure(unsafe);
}

}  // namespace kvflow
