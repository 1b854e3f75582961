// One queue pair of a reader's, from its dial over one path until it breaks or is closed.
#pragma once

#include "backends/rdma/calls.h"
#include "backends/rdma/send_queue.h"

namespace kvflow {

// The engine's lock guards all of it.
class RdmaConnection : public std::enable_shared_from_this<RdmaConnection>, Counted {
 public:
  // None of these is called from within `dial`, or after `close`.
  class Owner {
   public:
    // Its own queue pair is made, and the peer is about to be asked for the other.
    virtual void opened() = 0;
    virtual void connected(RdmaConnection& connection) = 0;
    virtual void dial_failed(RdmaConnection& connection, const std::string& why) = 0;
    virtual void broke(RdmaConnection& connection, const std::string& why, bool path_failed) = 0;

   protected:
    ~Owner() = default;
  };

  RdmaConnection(Fabric& fabric, RdmaPeer& peer, Owner& owner, size_t nic, const Path& path);

  void dial();
  // Interrupts its reads, and has the peer drop its end. The owner must call it, once.
  void close();

  bool up() const { return up_; }
  const std::shared_ptr<SendQueue>& send_queue() const { return send_queue_; }

  const Path path;

 private:
  void ask_peer();
  void connect(const QueuePair::ConnInfo& theirs);
  void probe();
  // The callback for one step of the dial: it goes on to `next` or fails, unless this has been closed.
  std::function<void(const Status&)> then(void (RdmaConnection::*next)());

  Fabric& fabric_;
  RdmaPeer& peer_;
  Owner* owner_;  // Null once it is closed. `peer_` may then be gone.
  const size_t nic_;
  std::optional<uint32_t> slot_;
  std::shared_ptr<QueuePair> queue_pair_;  // Until the send queue takes it.
  std::shared_ptr<SendQueue> send_queue_;
  Timer probe_timeout_;
  bool up_ = false;
};

}  // namespace kvflow
