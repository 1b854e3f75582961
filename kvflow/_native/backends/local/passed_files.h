// Descriptors that are passed over Unix sockets, between two containers that share only a network namespace.
#pragma once

#include <map>

#include "core/peer_files.h"

namespace kvflow {

// Each end listens on an abstract socket, connects to the other's, and offers on the connection that it made.
// Nothing here waits: an offer has arrived by the time that the peer hears of it.
class PassedFiles final : public PeerFiles {
 public:
  struct Address {
    uint64_t name = 0;   // Anyone in the network namespace can list it.
    uint64_t token = 0;  // Only the peer is told it.
  };

  // Starts to listen. Throws if it cannot.
  PassedFiles();

  const Address& address() const { return address_; }
  // Throws unless this OS user listens there.
  void connect(const Address& theirs);
  // Call it once the peer has connected. Stops listening.
  void accept();

  bool needs_offers() const override { return true; }
  void offer(int fd) override;
  Fd take(int64_t fd, const std::string& name, int flags, const char* doing) override;
  bool is_this_process() const override { return false; }

 private:
  const Address address_;
  Fd listener_, out_, in_;
  // By name, since frames that name files are not always handled in the order of their offers.
  std::multimap<std::string, Fd> offered_;
};

}  // namespace kvflow
