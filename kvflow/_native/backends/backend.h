// A way to move bytes between two engines. docs/architecture.md says how to add one.
#pragma once

#include "core/link.h"
#include "core/socket.h"
#include "device/devices.h"

namespace kvflow {

// The connections that the handshake opened. A back end takes those that it needs.
struct LinkSockets {
  Socket control;
  std::vector<Socket> lanes;
  // Set by a back end that carries the link's frames itself. Otherwise they go over `control`.
  std::unique_ptr<Stream> stream;
  // Set by `local`, for the back ends that go with it.
  std::shared_ptr<PeerFiles> files;
};

// One back end's side of one link, from the handshake until it is connected.
class Endpoint : Counted {
 public:
  // How much of the peer's memory it can move. These numbers travel on the wire.
  enum class Coverage : int {
    kNone,
    kSome,  // Some kinds of memory, or only while its hardware works.
    kAll,   // All host memory, always. The back ends after it are not connected.
  };

  virtual ~Endpoint() = default;

  // These three run on the event loop, without the lock.

  // What the peer's `probe` is given. A later release may append to it.
  virtual std::string conn_info() const = 0;
  virtual Coverage probe(Reader their_conn_info) = 0;
  // How many more authenticated TCP connections it wants. Both ends must give the same number.
  virtual int lanes() const { return 0; }

  // Called under the lock, if both ends' probes succeeded. The link already has every back end that ranks
  // after this one, so the mover can find its fallback in the link's router.
  virtual std::shared_ptr<Mover> connect(Link& link, LinkSockets& sockets) = 0;
};

// What one engine's links share of a back end.
class Backend : Counted {
 public:
  struct Context {
    Runtime& runtime;
    Grants& grants;
    Devices& devices;
    // The user's. "required" is added if there are any, or if `tcp` is not allowed.
    std::map<std::string, std::string> options;
  };

  virtual ~Backend() = default;

  // Called without the lock.
  virtual std::unique_ptr<Endpoint> endpoint() = 0;
  // The engine has a new registration.
  virtual void register_memory(const Grant&) {}
  // The engine is about to close. Calls back once no peer has its memory open.
  virtual void recall(std::function<void()> done) { done(); }
  // Every link has ended. Calls back once `stop` has nothing slow left to wait for.
  virtual void wind_down(std::function<void()> done) { done(); }
  virtual void report(std::map<std::string, uint64_t>& /*stats*/) const {}
  // Called without the lock, once no link, grant or pending work is left and the engine's threads have ended.
  virtual void stop() {}
};

// A back end's row in the registry, which defining one at namespace scope adds.
class BackendType {
 public:
  // Runs on a worker without the lock, so it may block. It throws if the back end cannot work here.
  using Open = std::shared_ptr<Backend> (*)(const Backend::Context&);

  enum class Use { kByDefault, kOnlyByName };

  template <class T>
  static std::shared_ptr<Backend> make(const Backend::Context& context) {
    return std::make_shared<T>(context);
  }

  // `transport` is the name by which users allow it. If that is another back end's name, it is connected
  // only beside that one. A lower `rank` is tried first.
  BackendType(const char* name, const char* transport, int rank, Open open, Use use = Use::kByDefault)
      : name(name), transport(transport), open(open), by_default(use == Use::kByDefault) {
    registry().emplace(rank, this);
    Counters::add_transport(transport);
  }

  // Best first.
  static std::vector<const BackendType*> all() {
    std::vector<const BackendType*> types;
    for (const auto& [rank, type] : registry()) types.push_back(type);
    return types;
  }

  static const BackendType& named(std::string_view name) {
    for (const BackendType* type : all()) {
      if (type->name == name) return *type;
    }
    throw Failure(Code::kInvalid, "there is no back end named " + std::string(name));
  }

  const char* const name;
  const char* const transport;
  const Open open;
  const bool by_default;

 private:
  static std::multimap<int, const BackendType*>& registry() {
    static std::multimap<int, const BackendType*> types;
    return types;
  }
};

}  // namespace kvflow
