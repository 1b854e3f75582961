// A source's half of copying from device to device on one host: it gives out keys, and outlasts their
// readers.
#pragma once

#include "core/claim.h"
#include "device/ipc_keys.h"
#include "backends/ipc/liveness_pipe.h"
#include "device/npu.h"

namespace kvflow {

class Exports {
 public:
  Exports(Runtime& runtime, Grants& grants, std::function<Npu&(int)> device)
      : reactor_(runtime.reactor), grants_(grants), device_(std::move(device)) {}

  // Serves an EXPORT call. The claim stays open until the peer has closed its import.
  void serve(Link& link, uint64_t id, Reader& body);
  // The link has ended. What its peer has imported stays exported until that is closed, or for a moment.
  void outlast(uint64_t link);
  // Asks every importer to let go, and calls back when they have. Nothing is exported afterwards.
  void recall(std::function<void()> done);
  // Waits for no importer any longer.
  void abandon();

 private:
  // ACL wants importers to close first, then the exporter, and only then the memory freed.
  struct Export {
    IpcKeys keys;
    Hold hold;
  };

  // The peer on one link.
  struct Importer {
    Importer(Reactor& reactor, const LivenessPipe::Name& name)
        : lifeline(LivenessPipe::follow(name)), patience(reactor) {}

    Fd lifeline;
    Timer patience;
    std::vector<std::shared_ptr<Export>> unclosed;  // Those that it had open when the link ended.
  };

  std::shared_ptr<Export> export_of(uint64_t memory, Npu*& npu);
  void let_go(uint64_t link);
  void report_if_recalled();

  Reactor& reactor_;
  Grants& grants_;
  std::function<Npu&(int)> device_;
  std::unordered_map<uint64_t, std::shared_ptr<Export>> exports_;
  std::unordered_map<Claim*, std::function<void()>> recalls_;
  std::unordered_map<uint64_t, Importer> importers_;
  std::function<void()> recalled_;
};

}  // namespace kvflow
