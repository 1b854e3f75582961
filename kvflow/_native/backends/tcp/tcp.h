// The `tcp` transport: the receiver asks for slices, and the source sends each on the lane named.
#pragma once

#include "backends/tcp/lane.h"
#include "backends/tcp/pipe.h"
#include "core/link.h"

namespace kvflow {

class TcpMover : public Mover, public Supplier {
 public:
  TcpMover(Link& link, std::vector<Socket> sockets);
  ~TcpMover() override { disconnect(); }

  void hold_until_discarded(const std::shared_ptr<void>& token) override;
  int beat() override;
  void supply(std::shared_ptr<Source> send, uint64_t offset, uint64_t nbytes, uint32_t lane) override;
  void disconnect() override;

 private:
  void post(const Slice& slice) override;
  void fence(Move& move) override;
  std::unique_ptr<Framing> framing_for(const Socket& socket) const;

  Link& link_;
  std::shared_ptr<Pipes> pipes_;
  std::vector<std::shared_ptr<Lane>> lanes_;
};

}  // namespace kvflow
