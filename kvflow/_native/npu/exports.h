// A source's half of copying from device to device on one host: it gives out keys, and outlasts their
// readers.
#pragma once

#include "core/claim.h"
#include "npu/ipc_keys.h"
#include "npu/npu.h"

namespace kvflow {

class Exports {
 public:
  Exports(Grants& grants, std::function<Npu&(int)> device) : grants_(grants), device_(std::move(device)) {}

  // Serves an EXPORT call. The claim stays open until the peer has closed its import.
  void serve(Link& link, uint64_t id, Reader& body);
  // Asks every importer to let go, and calls back when they have. Nothing is exported afterwards.
  void recall(std::function<void()> done);

 private:
  // ACL wants importers to close first, then the exporter, and only then the memory freed.
  struct Export {
    IpcKeys keys;
    Hold hold;
  };

  std::shared_ptr<Export> export_of(uint64_t memory, Npu*& npu);

  Grants& grants_;
  std::function<Npu&(int)> device_;
  std::unordered_map<uint64_t, std::shared_ptr<Export>> exports_;
  std::unordered_map<Claim*, std::function<void()>> recalls_;
  std::function<void()> recalled_;
};

}  // namespace kvflow
