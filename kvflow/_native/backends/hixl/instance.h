// One HIXL engine: a device's buffers, offered at one of this host's addresses.
#pragma once

#include "backends/hixl/buffers.h"
#include "backends/hixl/hixl.h"
#include "device/acl/context.h"

namespace kvflow::hixl {

// Every method blocks, so call it without the lock, on a thread of kvflow's. They throw `Failure`.
class Instance : Counted {
 public:
  // Opens a port on `host` that nothing guards.
  Instance(Buffers& buffers, const std::string& host);
  // Call it beside no other method, once everything is disconnected.
  ~Instance() { close(); }

  // What a peer connects to.
  const std::string& name() const { return name_; }

  void connect(const std::string& peer);
  // This is no fence: what was being read may still land.
  void disconnect(const std::string& peer);
  // Gives a request. If it throws, the READ may have begun all the same.
  void* read(const std::string& peer, const TransferOpDesc& what);
  // Once it has said yes, or thrown, the request is gone. Only a yes proves that nothing more is written.
  bool is_complete(void* request);

  Buffers& buffers;

 private:
  void initialize(const std::string& host);
  void close();

  acl::OwnContext context_;
  Object object_;
  std::string name_;
  std::vector<void*> registrations_;
};

// The address that this end of a connected socket has, as HIXL writes it.
std::string host_of(int socket);

}  // namespace kvflow::hixl
