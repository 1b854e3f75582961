// The `ipc` back end copies from device to device. It goes with `local`, which shows that both are on one
// host.
#include "backends/backend.h"

#include <unistd.h>

#include "backends/ipc/ipc.h"

namespace kvflow {
namespace {

class IpcEndpoint : public Endpoint {
 public:
  explicit IpcEndpoint(Depot& depot) : depot_(depot) {}

  std::string conn_info() const override { return std::string(Buffer().put(getpid()).view()); }

  Coverage probe(Reader theirs) override {
    same_process_ = theirs.get<pid_t>() == getpid();
    return Coverage::kSome;
  }

  std::shared_ptr<Mover> connect(Link& link, LinkSockets&) override {
    return std::make_shared<IpcMover>(link, depot_, link.router().staging(), same_process_);
  }

 private:
  Depot& depot_;
  bool same_process_ = false;
};

class IpcBackend : public Backend {
 public:
  explicit IpcBackend(const Context& context) : depot_(context.depot) {}

  std::unique_ptr<Endpoint> endpoint() override { return std::make_unique<IpcEndpoint>(depot_); }

 private:
  Depot& depot_;
};

const BackendType kIpc{"ipc", "local", 10, BackendType::make<IpcBackend>};

}  // namespace
}  // namespace kvflow
