// The `tcp` back end works between any two engines. Its handshake agrees on the number of lanes.
#include "backends/backend.h"

#include "backends/tcp/tcp.h"

namespace kvflow {
namespace {

constexpr uint32_t kMaxLanes = 16;  // Each is a descriptor, for every link.

class TcpEndpoint : public Endpoint {
 public:
  explicit TcpEndpoint(uint32_t workers) : lanes_(std::min(workers, kMaxLanes)) {}

  std::string conn_info() const override { return std::string(Buffer().put(lanes_).view()); }

  Coverage probe(Reader theirs) override {
    lanes_ = std::min(lanes_, theirs.get<uint32_t>());
    if (lanes_ == 0) throw malformed("an offer of no lanes");
    return Coverage::kAll;
  }

  int lanes() const override { return lanes_; }

  std::shared_ptr<Mover> connect(Link& link, LinkSockets& sockets) override {
    return std::make_shared<TcpMover>(link, std::move(sockets.lanes));
  }

 private:
  uint32_t lanes_;
};

class TcpBackend : public Backend {
 public:
  explicit TcpBackend(const Context& context) : workers_(context.runtime.workers.count()) {}

  std::unique_ptr<Endpoint> endpoint() override { return std::make_unique<TcpEndpoint>(workers_); }

 private:
  const uint32_t workers_;
};

const BackendType kTcp{"tcp", "tcp", 40, BackendType::make<TcpBackend>};

}  // namespace
}  // namespace kvflow
