// The `local` transport: one copy, straight from the pages of a peer on this host.
#pragma once

#include <unordered_map>

#include "backends/local/process.h"
#include "core/segment.h"
#include "host/host.h"

namespace kvflow {

struct LocalPeer {
  Process process;
  bool readable = false;  // Whether the kernel lets us read its ordinary memory.
  std::unique_ptr<Mapping> grant_table;
};

class LocalMover : public HostMover {
 public:
  LocalMover(Runtime& runtime, LocalPeer peer) : HostMover(runtime, "local"), peer_(std::move(peer)) {}

  bool attach(Move& move) override;
  Status confirm(const Move& move) override;
  void forget(uint64_t memory) override;
  void close() override;

 private:
  // A peer's registration, mapped into this process.
  struct View {
    std::shared_ptr<const Memory> memory;
    Bases bases;
    std::vector<std::shared_ptr<Mapping>> mappings;
  };

  std::shared_ptr<const View> view_of(const std::shared_ptr<const Memory>& memory);
  std::shared_ptr<const View> map(const std::shared_ptr<const Memory>& memory) const;
  void copy(const Slice& slice) const override;

  const LocalPeer peer_;
  std::unordered_map<uint64_t, std::shared_ptr<const View>> views_;  // Null for ordinary memory.
};

}  // namespace kvflow
