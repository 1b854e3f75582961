// The `local` transport: one copy, straight from the pages of a peer on this host.
#pragma once

#include "backends/local/process.h"
#include "backends/local/views.h"
#include "host/host.h"

namespace kvflow {

struct LocalPeer {
  Process process;
  bool readable = false;  // Whether the kernel lets us read its ordinary memory.
  std::shared_ptr<PeerFiles> files;
  std::unique_ptr<Mapping> grant_table;
};

class LocalMover : public HostMover {
 public:
  LocalMover(Link& link, LocalPeer peer);

  bool needs_packing(const End& src) const override { return !src.pinnable(); }
  bool attach(Move& move) override;
  void called(uint64_t id, uint8_t verb, Reader& body) override;
  void forget(uint64_t memory) override { views_->forget(memory); }
  void close() override { views_->close(); }

 private:
  void post(const Slice& slice) override;
  void post_waiting();
  void fence(Move& move) override;
  Status confirm(const Move& move) override;
  void copy(const Slice& slice) const override;

  const LocalPeer peer_;
  std::shared_ptr<Views> views_;
  std::multimap<const Move*, Slice> waiting_;  // For their views to open.
};

}  // namespace kvflow
