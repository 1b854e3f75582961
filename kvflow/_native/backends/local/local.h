// The `local` transport: one copy, straight from the pages of a peer on this host.
#pragma once

#include <unordered_map>

#include "backends/local/local_peer.h"
#include "host/host.h"

namespace kvflow {

class LocalMover : public HostMover {
 public:
  LocalMover(Runtime& runtime, LocalPeer& neighbour);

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

  Process process_;
  bool readable_;
  std::unique_ptr<Mapping> grant_table_;
  std::unordered_map<uint64_t, std::shared_ptr<const View>> views_;  // Null for ordinary memory.
};

}  // namespace kvflow
