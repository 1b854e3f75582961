// The `hixl` back end moves device memory on the NPU's own NIC, or over HCCS. Engines register their devices
// at any time, so its handshake has nothing to swap, and a link dials each path when it first needs it.
#include "backends/hixl/mover.h"

namespace kvflow::hixl {
namespace {

class HixlEndpoint : public Endpoint {
 public:
  explicit HixlEndpoint(Fabric& fabric) : fabric_(fabric) {}

  std::string conn_info() const override { return {}; }
  Coverage probe(Reader) override { return Coverage::kSome; }

  std::shared_ptr<Mover> connect(Link& link, LinkSockets& sockets) override {
    return std::make_shared<HixlMover>(fabric_, link, host_of(sockets.control.fd()));
  }

 private:
  Fabric& fabric_;
};

class HixlBackend : public Backend {
 public:
  explicit HixlBackend(const Context& context) : fabric_(context) { library(); }

  std::unique_ptr<Endpoint> endpoint() override { return std::make_unique<HixlEndpoint>(fabric_); }

  void register_memory(const Grant& grant) override {
    if (HixlMover::is_npu(grant.memory().device)) fabric_.prepare(grant.memory().device);
  }

  void wind_down(std::function<void()> done) override { fabric_.wind_down(std::move(done)); }
  void report(std::map<std::string, uint64_t>& stats) const override { fabric_.report(stats); }
  void stop() override { fabric_.stop(); }

 private:
  Fabric fabric_;
};

// It opens a port that the secret does not guard.
const BackendType kHixl{"hixl", "hixl", 25, BackendType::make<HixlBackend>, BackendType::Use::kOnlyByName};

}  // namespace
}  // namespace kvflow::hixl
