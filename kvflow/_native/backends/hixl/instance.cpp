#include "backends/hixl/instance.h"

#include <netdb.h>

namespace kvflow::hixl {
namespace {

constexpr int32_t kConnectTimeoutMs = 5000;
// HIXL cannot pick a port, and another program may take ours before it binds.
constexpr int kPortsToTry = 3;

void check(uint32_t code, const std::string& doing) {
  if (code == kSuccess) return;
  throw Failure(Code::kDevice, doing + " failed with HIXL error " + std::to_string(code));
}

struct Address {
  explicit Address(int socket) {
    sockaddr_storage own{};
    socklen_t nbytes = sizeof own;
    getsockname(socket, reinterpret_cast<sockaddr*>(&own), &nbytes);
    getnameinfo(reinterpret_cast<sockaddr*>(&own), nbytes, host, sizeof host, port, sizeof port,
                NI_NUMERICHOST | NI_NUMERICSERV);
  }

  char host[NI_MAXHOST] = {}, port[NI_MAXSERV] = {};
};

std::string free_port(const std::string& host) {
  addrinfo wanted{}, *found = nullptr;
  wanted.ai_flags = AI_NUMERICHOST;
  if (getaddrinfo(host.c_str(), nullptr, &wanted, &found) != 0)
    throw Failure(Code::kDevice, "the link has no IP address to offer HIXL at");
  const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> address(found, freeaddrinfo);
  const Fd probe(socket(address->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0), "finding a port for HIXL");
  if (bind(probe.get(), address->ai_addr, address->ai_addrlen) < 0)
    throw system_failure(Code::kCapacity, "finding a port for HIXL");
  return Address(probe.get()).port;
}

}  // namespace

std::string host_of(int socket) {
  const std::string host = Address(socket).host, v4_in_v6 = "::ffff:";
  return host.rfind(v4_in_v6, 0) == 0 ? host.substr(v4_in_v6.size()) : host;
}

Instance::Instance(Buffers& buffers, const std::string& host)
    : buffers(buffers), context_(buffers.device.index()) {
  context_.enter();
  library().construct(&object_);
  try {
    initialize(host);
    for (const auto& [address, nbytes] : buffers.regions()) {
      void* handle = nullptr;
      check(library().register_memory(&object_, {address, nbytes}, kDeviceMemory, handle),
            "registering a buffer");
      registrations_.push_back(handle);
    }
  } catch (...) {
    close();
    throw;
  }
}

void Instance::initialize(const std::string& host) {
  for (int tries = 1;; ++tries) {
    const std::string port = free_port(host);
    name_ = (host.find(':') == std::string::npos ? host : "[" + host + "]") + ":" + port;
    // Version 1.3 selects the links that have no cap. The NPU's NIC gets the same port number as the host,
    // since other users of HIXL on this NPU have the default one.
    const Options options{
        {String("LocalCommRes"), String(R"({"version":"1.3"})")},
        {String("GlobalResourceConfig"), String(R"({"comm_resource_config.listen_port":")" + port + "\"}")}};
    const uint32_t code = library().initialize(&object_, String(name_), options);
    if (code == kSuccess || tries == kPortsToTry) return check(code, "starting at " + name_);
  }
}

void Instance::close() {
  attempt([&] { context_.enter(); });
  for (void* handle : registrations_) library().deregister_memory(&object_, handle);
  library().finalize(&object_);
  library().destruct(&object_);
}

void Instance::connect(const std::string& peer) {
  context_.enter();
  check(library().connect(&object_, String(peer), kConnectTimeoutMs), "connecting to " + peer);
}

void Instance::disconnect(const std::string& peer) {
  context_.enter();
  library().disconnect(&object_, String(peer), kConnectTimeoutMs);
}

void* Instance::read(const std::string& peer, const TransferOpDesc& what) {
  context_.enter();
  void* request = nullptr;
  check(library().transfer(&object_, String(peer), kRead, {what}, {}, request), "a READ from " + peer);
  return request;
}

bool Instance::is_complete(void* request) {
  context_.enter();
  int state = kWaiting;
  check(library().transfer_status(&object_, request, state), "a READ");
  if (state != kWaiting && state != kCompleted)
    throw Failure(Code::kDevice, "HIXL says that a READ has failed");
  return state == kCompleted;
}

}  // namespace kvflow::hixl
