#include "engine/core.h"

#include <fcntl.h>

#include "core/copy.h"
#include "core/cursor.h"
#include "core/pinning.h"
#include "core/receive.h"
#include "core/send.h"
#include "core/tls_stream.h"
#include "staging/through_host.h"

namespace kvflow {
namespace {

constexpr size_t kMaxEndings = 1024;
// A reason may come from the peer.
constexpr size_t kMaxReasonNbytes = 512;

}  // namespace

Core::Core(int workers)
    : runtime_(workers),
      leases_(runtime_, grants_),
      mailbox_(runtime_.events),
      pools_(runtime_, grants_),
      devices_(runtime_, pools_),
      staged_(std::make_shared<DeviceStaging>(runtime_, pools_, nullptr)) {}

void Core::stop() {
  {
    Monitor::Lock lock(runtime_.monitor);
    const Status closed{Code::kPeerLost, "the engine was closed"};
    leases_.close(closed);
    for (const auto& [name, node] : std::exchange(nodes_, {})) node->stop();
    for (const auto& [id, link] : decltype(links_)(links_)) link->close(closed);
    for (const auto& [id, operation] : decltype(operations_)(operations_)) operation->conclude(closed);
    grants_.revoke_all(closed);  // Last, because leases revoke their own grants.
    for (runtime_.monitor.run_deferred(); runtime_.moves > 0 || runtime_.monitor.work_pending();
         runtime_.monitor.run_deferred()) {
      Monitor::Unlock unlock(runtime_.monitor);
      std::this_thread::sleep_for(std::chrono::microseconds(50));
    }
  }
  runtime_.workers.stop();
  runtime_.reactor.stop();
  for (const auto& [name, backend] : std::exchange(backends_, {})) backend->stop();
  devices_.stop();
}

std::map<std::string, uint64_t> Core::stats() {
  Monitor::Lock lock(runtime_.monitor);
  std::map<std::string, uint64_t> stats{{"links", links_.size()},
                                        {"grants", grants_.size()},
                                        {"packed_nbytes", pools_.packed_nbytes},
                                        {"offers", leases_.count(LeaseKind::kOffer)},
                                        {"reservations", leases_.count(LeaseKind::kReservation)},
                                        {"operations", operations_.size()}};
  for (const auto& [name, backend] : backends_) backend->report(stats);
  devices_.report(stats);
  return stats;
}

MemoryDescriptor Core::grant(uint64_t blocks, std::vector<Tensor> tensors, uint8_t access,
                             std::string description, Device device, bool transient) {
  const bool pinnable = is_pinnable(tensors, device);
  Monitor::Lock lock(runtime_.monitor);
  const auto grant = grants_.open(blocks, std::move(tensors), access, device, pinnable);
  grant->description = std::make_shared<std::string>(std::move(description));
  if (!transient) {
    for (const auto& [name, backend] : backends_) backend->register_memory(*grant);
  }
  return grant->descriptor();
}

std::unique_ptr<Endpoint> Core::endpoint(const std::string& name) {
  Monitor::Lock lock(runtime_.monitor);
  const auto backend = backends_.at(name);
  Monitor::Unlock unlock(runtime_.monitor);
  return backend->endpoint();
}

uint64_t Core::link(Link::Terms terms, const Connection& control, const std::vector<Connection>& lanes,
                    const std::vector<Endpoint*>& endpoints) {
  const auto duplicate = [](const Connection& connection) {
    return Socket(Fd(fcntl(connection.fd, F_DUPFD_CLOEXEC, 0), "taking over a socket"), connection.tls);
  };
  Monitor::Lock lock(runtime_.monitor);
  LinkSockets sockets{duplicate(control), {}, nullptr, nullptr};
  for (const Connection& lane : lanes) sockets.lanes.push_back(duplicate(lane));
  const auto link = std::make_shared<Link>(runtime_, static_cast<Link::Owner&>(*this), ++last_id_, terms);
  link->router().set_staging(std::make_shared<DeviceStaging>(runtime_, pools_, link.get()),
                             std::make_shared<HostStaging>(pools_, *link));
  for (auto worst = endpoints.rbegin(); worst != endpoints.rend(); ++worst)
    link->router().prefer((*worst)->connect(*link, sockets));
  if (!sockets.stream) {
    sockets.stream = std::make_unique<SocketStream>(runtime_.reactor.poller(), std::move(sockets.control));
    if (control.tls) sockets.stream = std::make_unique<TlsStream>(std::move(sockets.stream), control.tls);
  }
  link->open(std::move(sockets.stream));
  links_.emplace(link->id(), link);
  return link->id();
}

std::shared_ptr<Link> Core::find_link(uint64_t id) const {
  if (const auto found = links_.find(id); found != links_.end()) return found->second;
  for (const auto& [ended, why] : endings_) {
    if (ended == id) throw Failure(Code::kPeerLost, "the link has ended: " + why);
  }
  throw Failure(Code::kPeerLost, "the link has ended");
}

std::shared_ptr<Grant> Core::checked(const Own& own, uint64_t nbytes) const {
  auto grant = grants_.find(own.grant);
  own.plan.check(grant->memory());
  if (own.plan.nbytes() != nbytes) throw Failure(Code::kInvalid, "the two sides differ in size");
  return grant;
}

Event Core::pull(uint64_t link_id, End src, Own dst, std::string notification, Seconds timeout) {
  Monitor::Lock lock(runtime_.monitor);
  return runtime_.counters->counting_refusal(Counters::Role::kPull, [&] {
    const auto link = find_link(link_id);
    auto grant = checked(dst, src.plan.nbytes());
    const auto pull = std::make_shared<Receive>(link, std::move(src), std::move(grant), std::move(dst.plan));
    pull->role = Counters::Role::kPull;
    pull->notification = std::move(notification);
    return exchange(*link, pull, timeout);
  });
}

Event Core::push(uint64_t link_id, Own src, End dst, std::string notification, Seconds timeout) {
  Monitor::Lock lock(runtime_.monitor);
  return runtime_.counters->counting_refusal(Counters::Role::kPush, [&] {
    const auto link = find_link(link_id);
    auto grant = checked(src, dst.plan.nbytes());
    const auto push = std::make_shared<Send>(link, std::move(grant), std::move(src.plan), std::move(dst));
    push->role = Counters::Role::kPush;
    push->notification = std::move(notification);
    return exchange(*link, push, timeout);
  });
}

Event Core::copy(Own src, Own dst, Seconds timeout) {
  Monitor::Lock lock(runtime_.monitor);
  return runtime_.counters->counting_refusal(Counters::Role::kCopy, [&] {
    const Seconds started = now();
    const auto from = checked(src, dst.plan.nbytes());
    const auto to = checked(dst, src.plan.nbytes());
    // Within one cache, Python has compared the block ids, which is quicker.
    if (from != to) {
      Monitor::Unlock unlock(runtime_.monitor);
      if (overlap(src.plan, from->descriptor(), dst.plan, to->descriptor())) {
        throw Failure(Code::kInvalid, "the source blocks and the destination blocks overlap in memory");
      }
    }
    // Either grant may have been revoked while the lock was released.
    const auto copy = std::make_shared<Copy>(runtime_, grants_.find(src.grant), std::move(src.plan),
                                             grants_.find(dst.grant), std::move(dst.plan));
    copy->role = Counters::Role::kCopy;
    Mover* const direct = pools_.mover(copy->source(), copy->destination());
    copy->start(direct ? *direct : *staged_);
    return track(copy, started, timeout);
  });
}

Event Core::call(uint64_t link_id, Call kind, std::string payload, Seconds timeout, bool spin) {
  Monitor::Lock lock(runtime_.monitor);
  const auto link = find_link(link_id);
  const auto request = std::make_shared<Request>(link, kind, std::move(payload));
  if (spin) return exchange(*link, request, timeout);
  link->submit(request);
  return track(request, now(), timeout);
}

Event Core::lease(const std::string& key, std::vector<TicketLease::Selection> selections,
                  const std::vector<Manifest>& wanted, Seconds ttl, const StreamEvents& events) {
  Monitor::Lock lock(runtime_.monitor);
  const auto lease = leases_.open(key, std::move(selections), wanted, ttl, events.size());
  for (const auto& event : events) {
    if (lease->concluded()) break;
    devices_[event->device].after(event, lease,
                                  [this, key](const Status& status) { leases_.event_reached(key, status); });
  }
  return track(lease, now(), kNever);
}

void Core::open_node(uint64_t name, std::shared_ptr<store::Storage> storage, uint64_t memory) {
  Monitor::Lock lock(runtime_.monitor);
  const auto node = std::make_shared<store::Node>(runtime_, grants_, std::move(storage), memory);
  nodes_.emplace(name, node);
  node->start();
}

void Core::close_node(uint64_t name) {
  Monitor::Lock lock(runtime_.monitor);
  if (const auto node = nodes_.extract(name)) node.mapped()->stop();
}

store::Node& Core::find_node(uint64_t name) const {
  const auto found = nodes_.find(name);
  if (found == nodes_.end()) throw Failure(Code::kPeerLost, "the node has left");
  return *found->second;
}

std::string Core::ask_node(std::string_view request) {
  Monitor::Lock lock(runtime_.monitor);
  Reader body(request);
  store::Node& node = find_node(body.get<uint64_t>());
  return node.answer(body.get<store::Verb>(), body);
}

std::map<std::string, uint64_t> Core::node_stats(uint64_t name) {
  Monitor::Lock lock(runtime_.monitor);
  return find_node(name).stats();
}

Event Core::wait_for_streams(const StreamEvents& events, Seconds timeout) {
  return start(
      [&](std::shared_ptr<Operation> wait) {
        const auto left = std::make_shared<size_t>(events.size());
        for (const auto& event : events) {
          devices_[event->device].after(event, wait, [wait, left](const Status& status) {
            if (!status.ok() || --*left == 0) wait->conclude(status);
          });
        }
      },
      timeout);
}

Event Core::start(const std::function<void(std::shared_ptr<Operation>)>& begin, Seconds timeout) {
  Monitor::Lock lock(runtime_.monitor);
  const auto operation = std::make_shared<Operation>(runtime_);
  begin(operation);
  return track(operation, now(), timeout);
}

Event Core::recall(Seconds timeout) { return ask_backends(&Backend::recall, timeout); }

Event Core::wind_down() { return ask_backends(&Backend::wind_down, kNever); }

Event Core::ask_backends(void (Backend::*step)(std::function<void()>), Seconds timeout) {
  return start(
      [&](std::shared_ptr<Operation> wait) {
        const auto left = std::make_shared<size_t>(backends_.size());
        for (const auto& [name, backend] : backends_) {
          (*backend.*step)([wait, left] {
            if (--*left == 0) wait->conclude({});
          });
        }
      },
      timeout);
}

void Core::renew(const std::string& key, Seconds ttl) {
  Monitor::Lock lock(runtime_.monitor);
  leases_.find(key).expire_at(now() + ttl);
}

Event Core::revoke(uint64_t grant) {
  Monitor::Lock lock(runtime_.monitor);
  const auto memory = grants_.find(grant)->descriptor().memory;
  // An error from here on would tell the caller that it has its memory back, while that is still written.
  return [&]() noexcept {
    const auto fence = std::make_shared<Fence>(runtime_);
    grants_.revoke(grant, Grants::lapse(grant), [fence] { fence->pass(); });
    for (const auto& [id, link] : links_) link->unregistered(*memory);
    return track(fence, now(), kNever);
  }();
}

Event Core::ready(uint64_t link) {
  return start(
      [&](auto wait) {
        find_link(link)->router().preferred().when_ready(
            [wait](const Status& status) { wait->conclude(status); });
      },
      kNever);
}

Event Core::open_backend(const std::string& name, std::map<std::string, std::string> options) {
  const Backend::Context context{runtime_, grants_, devices_, std::move(options)};
  const BackendType::Open open = BackendType::named(name).open;
  Monitor::Lock lock(runtime_.monitor);
  const auto fence = std::make_shared<Fence>(runtime_);
  const auto opened = std::make_shared<std::shared_ptr<Backend>>();
  runtime_.workers.offload([opened, open, context] { *opened = open(context); },
                           [this, opened, name, fence](const Status& status) {
                             if (*opened) backends_.emplace(name, *opened);
                             fence->conclude(status);
                             fence->pass();
                           });
  return track(fence, now(), kNever);
}

Event Core::unlink(uint64_t link_id, Seconds timeout) {
  Monitor::Lock lock(runtime_.monitor);
  const auto found = links_.find(link_id);
  const auto link = found == links_.end() ? nullptr : found->second;
  const auto fence = std::make_shared<Fence>(runtime_, [link] { link->close(Link::unlinked()); });
  if (link) {
    link->after_closing([fence] { fence->pass(); });
    link->drain();
  } else {
    fence->pass();
  }
  return track(fence, now(), timeout);
}

Event Core::exchange(Link& link, const std::shared_ptr<Exchange>& exchange, Seconds timeout) {
  const Seconds started = now();
  link.submit(exchange);
  // The caller holds the GIL. Giving it up can cost 5 ms, so that is left to `keep_spinning`.
  constexpr Seconds kFirstSpin = 50e-6;
  const bool worth_spinning = link.spin_for(*exchange, started, kFirstSpin);
  Event event = track(exchange, started, timeout);
  if (worth_spinning) event.link = link.id(), event.seconds = started;
  return event;
}

void Core::keep_spinning(const Event& pending) {
  Monitor::Lock lock(runtime_.monitor);
  const auto link = links_.find(pending.link);
  const auto operation = operations_.find(pending.id);
  if (link == links_.end() || operation == operations_.end()) return;
  const auto exchange = std::static_pointer_cast<Exchange>(operation->second);
  std::shared_ptr(link->second)->spin_for(*exchange, pending.seconds, Spinning::kMaxTime);
}

Event Core::track(const std::shared_ptr<Operation>& operation, Seconds started, Seconds timeout) noexcept {
  if (operation->ended()) return last_event(*operation, started);
  Event pending;
  pending.id = operation->outcome.id = ++last_id_;
  pending.completion = std::make_shared<Completion>();
  operations_.emplace(pending.id, operation);
  runtime_.counters->in_flight += operation->role.has_value();
  if (timeout != kNever) operation->set_deadline(started + timeout, timeout);
  operation->on_end = [this, started, completion = pending.completion](Operation& ended) {
    runtime_.counters->in_flight -= ended.role.has_value();
    const uint64_t id = ended.outcome.id;
    Status status = ended.outcome.status;
    operations_.erase(id);
    completion->finish(last_event(ended, started));
    if (!completion->detached()) runtime_.events.post(Event::Kind::kEnded, 0, id, {}, std::move(status));
  };
  return pending;
}

Event Core::last_event(Operation& operation, Seconds started) {
  Event event = std::move(operation.outcome);
  event.seconds = now() - started;
  if (operation.role && event.status.ok()) runtime_.counters->moved(*operation.role, event);
  return event;
}

void Core::cancel(uint64_t operation) {
  Monitor::Lock lock(runtime_.monitor);
  const auto found = operations_.find(operation);
  if (found != operations_.end()) found->second->cancel();
}

bool Core::running(uint64_t operation) {
  Monitor::Lock lock(runtime_.monitor);
  return operations_.count(operation) > 0;
}

bool Core::link_is_open(uint64_t link) {
  Monitor::Lock lock(runtime_.monitor);
  const auto found = links_.find(link);
  return found != links_.end() && std::shared_ptr(found->second)->takes_calls();
}

void Core::close_link(uint64_t link, const Status& why, const Status& for_peer) {
  Monitor::Lock lock(runtime_.monitor);
  attempt([&] { find_link(link)->close(why, for_peer); });
}

void Core::answer(uint64_t link, uint64_t query, const Status& status, std::string_view payload) {
  Monitor::Lock lock(runtime_.monitor);
  attempt([&] { find_link(link)->answer(query, status, payload); });
}

void Core::collected(size_t message_nbytes) {
  Monitor::Lock lock(runtime_.monitor);
  mailbox_.collected(message_nbytes);
}

void Core::called(Link& link, uint64_t id, Call kind, Reader& body) {
  switch (kind) {
    case Call::kMessage:
      mailbox_.deliver(link.id(), body.rest());
      return link.answer(id, {});
    case Call::kQuery:
      return runtime_.events.post_query(link.id(), id, body.rest());
    case Call::kClaim:
    case Call::kArrived:
    case Call::kWaive:
    case Call::kRenew:
      return leases_.called(link, id, kind, body);
    case Call::kStore:
    case Call::kStoreClaim:
      return find_node(body.get<uint64_t>()).called(link, id, body);
    default:
      throw malformed("an unknown call");
  }
}

void Core::unlinked(Link& link, const Status& why) {
  runtime_.events.post(Event::Kind::kUnlinked, link.id(), 0, {}, why);
  endings_.emplace_front(link.id(), why.text.substr(0, kMaxReasonNbytes));
  if (endings_.size() > kMaxEndings) endings_.pop_back();
  links_.erase(link.id());
}

}  // namespace kvflow
