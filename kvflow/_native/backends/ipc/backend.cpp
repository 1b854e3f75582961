// The `ipc` back end copies from device to device. It goes with `local`, which shows that both are on one
// host.
#include "backends/backend.h"

#include "backends/ipc/ipc.h"

namespace kvflow {
namespace {

class IpcEndpoint : public Endpoint {
 public:
  IpcEndpoint(Devices& devices, Exports& exports) : devices_(devices), exports_(exports) {}

  std::string conn_info() const override { return {}; }
  Coverage probe(Reader) override { return Coverage::kSome; }

  std::shared_ptr<Mover> connect(Link& link, LinkSockets& sockets) override {
    return std::make_shared<IpcMover>(link, devices_, exports_, sockets.files);
  }

 private:
  Devices& devices_;
  Exports& exports_;
};

class IpcBackend : public Backend {
 public:
  explicit IpcBackend(const Context& context)
      : devices_(context.devices),
        exports_(context.runtime, context.grants, context.devices),
        monitor_(context.runtime.monitor) {}

  std::unique_ptr<Endpoint> endpoint() override { return std::make_unique<IpcEndpoint>(devices_, exports_); }
  void recall(std::function<void()> done) override { exports_.recall(std::move(done)); }

  void stop() override {
    Monitor::Lock lock(monitor_);
    exports_.abandon();
  }

 private:
  Devices& devices_;
  Exports exports_;
  Monitor& monitor_;
};

const BackendType kIpc{"ipc", "local", 10, BackendType::make<IpcBackend>};

}  // namespace
}  // namespace kvflow
