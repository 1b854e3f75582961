// A source's half of copying from device to device on one host: it gives out IPC handles, and keeps them open
// until their importers have closed them.
#pragma once

#include "backends/ipc/liveness_pipe.h"
#include "core/claim.h"
#include "device/devices.h"
#include "device/ipc_handles.h"

namespace kvflow {

class Exports {
 public:
  Exports(Runtime& runtime, Grants& grants, Devices& devices)
      : reactor_(runtime.reactor), grants_(grants), devices_(devices) {}

  // Serves an EXPORT call. The claim stays open until the peer has closed its import.
  void serve(Link& link, PeerFiles& files, uint64_t id, Reader& body);
  // The link has ended. What its peer has imported stays exported until that is closed, or for 3 s.
  void link_ended(uint64_t link);
  // Asks every importer to close its imports, and calls back when they have. Nothing is exported afterwards.
  void recall(std::function<void()> done);
  // Waits for no importer any longer.
  void abandon();

 private:
  // Importers must close first, then the exporter, and only then may the memory be freed.
  struct Export {
    IpcHandles handles;
    Hold hold;
  };

  // The peer on one link.
  struct Importer {
    Importer(Reactor& reactor, PeerFiles& files, const LivenessPipe::Name& name)
        : pipe(LivenessPipe::follow(files, name)), timeout(reactor) {}

    Fd pipe;
    Timer timeout;
    std::vector<std::shared_ptr<Export>> unclosed;  // Those that it had open when the link ended.
  };

  std::shared_ptr<Export> export_of(const std::shared_ptr<Grant>& grant);
  void drop_importer(uint64_t link);
  void report_if_recalled();

  Reactor& reactor_;
  Grants& grants_;
  Devices& devices_;
  std::unordered_map<uint64_t, std::shared_ptr<Export>> exports_;
  std::unordered_map<Claim*, std::function<void()>> recalls_;
  std::unordered_map<uint64_t, Importer> importers_;
  std::function<void()> recalled_;
  bool closing_ = false;
};

}  // namespace kvflow
