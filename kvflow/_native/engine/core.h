// One engine's native half: all that Cython calls. Each method takes the lock itself.
#pragma once

#include <deque>
#include <map>

#include "backends/backend.h"
#include "core/completion.h"
#include "core/mailbox.h"
#include "handoff/leases.h"
#include "store/node.h"

namespace kvflow {

class Core final : Link::Owner, Counted {
 public:
  // A part of a registration here.
  struct Own {
    uint64_t grant = 0;
    Plan plan;
  };

  using StreamEvents = std::vector<std::shared_ptr<StreamEvent>>;

  explicit Core(int workers);
  ~Core() { stop(); }

  // Aborts everything, and returns once no thread touches memory. The last events stay to be taken.
  void stop();

  Devices& devices() { return devices_; }
  Monitor& monitor() { return runtime_.monitor; }
  Events& events() { return runtime_.events; }
  std::map<std::string, uint64_t> stats();
  std::shared_ptr<Counters> counters() const { return runtime_.counters; }

  // A `transient` grant lasts for one call, so back ends register it only if they come to move its bytes.
  MemoryDescriptor grant(uint64_t blocks, std::vector<Tensor> tensors, uint8_t access,
                         std::string description = {}, Device device = {}, bool transient = false);

  struct Connection {
    int fd;
    std::shared_ptr<Tls> tls = nullptr;  // Null if it is not encrypted.
  };

  // For a handshake. The back end must have been opened.
  std::unique_ptr<Endpoint> endpoint(const std::string& backend);
  // `endpoints` are those that both ends agreed on, best first. The descriptors are duplicated.
  uint64_t link(Link::Terms terms, const Connection& control, const std::vector<Connection>& lanes,
                const std::vector<Endpoint*>& endpoints);

  // Each of these gives the operation's last event if it has ended already. Otherwise it gives a
  // pending event, with the operation's id and its `Completion`.
  Event pull(uint64_t link, End src, Own dst, std::string notification, Seconds timeout);
  Event push(uint64_t link, Own src, End dst, std::string notification, Seconds timeout);
  Event copy(Own src, Own dst, Seconds timeout);
  // A caller that has more calls to make does not `spin` for the answer.
  Event call(uint64_t link, Call kind, std::string payload, Seconds timeout, bool spin = true);
  Event lease(const std::string& key, std::vector<TicketLease::Selection> selections,
              const std::vector<Manifest>& wanted, Seconds ttl, const StreamEvents& events);
  Event wait_for_streams(const StreamEvents& events, Seconds timeout);
  // `begin` is called under the lock, with an operation that it must conclude.
  Event start(const std::function<void(std::shared_ptr<Operation>)>& begin, Seconds timeout);
  Event revoke(uint64_t grant);
  // Ends once no peer has any of this engine's device memory open.
  Event recall(Seconds timeout);
  // Call it once every link has ended. It ends once `stop` will be quick.
  Event wind_down();
  // Ends once it is known which of the link's transports work.
  Event ready(uint64_t link);
  Event open_backend(const std::string& name, std::map<std::string, std::string> options);
  Event unlink(uint64_t link, Seconds timeout);

  // A store node serves `storage`, whose memory is the grant `memory`, to peers that give its name.
  void open_node(uint64_t name, std::shared_ptr<store::Storage> storage, uint64_t memory);
  void close_node(uint64_t name);
  // As a peer would ask, but only for what is answered at once.
  std::string ask_node(std::string_view request);
  std::map<std::string, uint64_t> node_stats(uint64_t name);

  void renew(const std::string& key, Seconds ttl);
  // A pending event that names a link may be answered soon. This spins for the rest of the time allowed.
  void keep_spinning(const Event& pending);
  void cancel(uint64_t operation);
  bool running(uint64_t operation);
  bool link_is_open(uint64_t link);
  void close_link(uint64_t link, const Status& why, const Status& for_peer);
  void answer(uint64_t link, uint64_t query, const Status& status, std::string_view payload);
  void collected(size_t message_nbytes);

 private:
  Grants& grants() override { return grants_; }
  void called(Link& link, uint64_t id, Call kind, Reader& body) override;
  void unlinked(Link& link, const Status& why) override;

  Event ask_backends(void (Backend::*step)(std::function<void()>), Seconds timeout);
  std::shared_ptr<Link> find_link(uint64_t id) const;
  store::Node& find_node(uint64_t name) const;
  std::shared_ptr<Grant> checked(const Own& own, uint64_t nbytes) const;
  Event exchange(Link& link, const std::shared_ptr<Exchange>& exchange, Seconds timeout);
  // The operation has begun, so a throw would leave it writing behind its caller's back.
  Event track(const std::shared_ptr<Operation>& operation, Seconds started, Seconds timeout) noexcept;
  Event last_event(Operation& operation, Seconds started);

  Runtime runtime_;
  Grants grants_;
  Leases leases_;
  Mailbox mailbox_;
  StagingPools pools_;
  Devices devices_;
  std::shared_ptr<Mover> staged_;
  std::map<std::string, std::shared_ptr<Backend>> backends_;
  std::map<uint64_t, std::shared_ptr<store::Node>> nodes_;
  std::unordered_map<uint64_t, std::shared_ptr<Link>> links_;
  // Why the latest links ended. If no call was in flight, the next one is the first to hear of it.
  std::deque<std::pair<uint64_t, std::string>> endings_;
  std::unordered_map<uint64_t, std::shared_ptr<Operation>> operations_;
  uint64_t last_id_ = 0;
};

}  // namespace kvflow
