// Everything in flight with one peer: requests, confirmations and heartbeats, whatever the transport.
#pragma once

#include <unordered_map>

#include "core/aborts.h"
#include "core/grant.h"
#include "core/incoming_pushes.h"
#include "core/router.h"
#include "core/source.h"
#include "core/spinning.h"

namespace kvflow {

class Link : public std::enable_shared_from_this<Link>, Counted {
 public:
  class Owner {
   public:
    virtual Grants& grants() = 0;
    // Must lead to one `answer`, or throw.
    virtual void called(Link& link, uint64_t id, Call kind, Reader& body) = 0;
    // Nothing more will be written on the link's behalf.
    virtual void unlinked(Link& link, const Status& why) = 0;

   protected:
    ~Owner() = default;
  };

  struct Terms {
    bool dialed = false;
    bool complete = false;  // The best back end reaches all host memory, both ways.
    Seconds liveness = 0;
    Seconds heartbeat = 0;
    // How long an aborted push waits for a silent peer. Both ends count on it, so it is part of the protocol.
    Seconds grace = 1;
  };

  Link(Runtime& runtime, Owner& owner, uint64_t id, Terms terms);

  // The router must have its movers by now.
  void open(std::unique_ptr<Stream> stream);

  void submit(const std::shared_ptr<Exchange>& exchange);
  // Such a call serves other exchanges, and so never waits for room. `answered` is not called once the link
  // has ended. If it throws, the link ends.
  std::shared_ptr<Exchange> ask(const BackendCall& call, std::string_view payload,
                                std::function<void(const Status&, Reader&)> answered);
  // Busy-polls for the answer on the caller's thread for a moment, unless that has lately been wasted.
  // It stops `limit` after `started`, and says whether it is worth going on.
  bool spin_for(const Exchange& exchange, Seconds started, Seconds limit) noexcept;

  // Handles the frames that have already come, and then tells whether a new call would be accepted.
  bool takes_calls();
  // Ends the link once both ends' calls have ended.
  void drain();
  // `for_peer` is what the peer's calls fail with.
  void close(const Status& why, const Status& for_peer) noexcept;
  void close(const Status& why) { close(why, why); }
  // Closes it without waiting for the peer to stop writing for our pushes.
  void sever(const Status& why);
  // While the result lives, a peer that is still there does not hear that the link has ended.
  std::shared_ptr<void> delay_bye();
  // Sends a heartbeat, even if the link has ended.
  void show_life();
  void after_closing(std::function<void()> callback) { closed_callbacks_.push_back(std::move(callback)); }

  uint64_t id() const { return id_; }
  const Terms& terms() const { return terms_; }
  Plan decode_plan(Reader& in) { return Plan::decode(in, patterns_); }
  Runtime& runtime() { return runtime_; }
  Grants& grants() { return owner_.grants(); }
  Router& router() { return router_; }
  // The stream's, which also carries inline transfers.
  const char* transport() const { return transport_; }
  // Writes the descriptor of a push's source.
  void describe(const MemoryDescriptor& source, Buffer& out);
  // Tells the peer to forget the memory, if it may know of it.
  void unregistered(const Memory& memory);
  // Logs a warning, and updates the transport that users see for the peer.
  void notice(const std::string& text);
  bool hung_up() { return !closed_.ok() || channel_->stream().hung_up(); }
  bool left() { return !closed_.ok() || channel_->stream().left(); }
  static Status lost() { return {Code::kPeerLost, "the peer closed the connection or died"}; }
  static Status out_of_reach() {
    return {Code::kInvalid,
            "the kernel forbids reading the source process's memory; allocate the source with "
            "kvflow.empty, or allow the \"tcp\" transport"};
  }
  static Status unlinked() { return {Code::kPeerLost, "the peer was unlinked"}; }

  bool ours(uint64_t exchange) const { return (exchange & 1) == terms_.dialed; }
  // Takes on the peer's exchange `id`.
  void adopt(std::shared_ptr<Exchange> exchange, uint64_t id);
  void retire(Exchange& exchange);
  std::shared_ptr<Exchange> find(uint64_t id) const;
  // Our claim `id` was granted. Until we `answer` it, the link does not count as drained.
  void keep_open(uint64_t id) { claims_.insert(id); }

  // Tells the peer to stop our push `id`, and calls back when it has, or is silent. No push begins meanwhile.
  void abort(uint64_t id, const Status& why, std::function<void()> over);
  IncomingPushes& incoming_pushes() { return incoming_pushes_; }
  // Keeps `token` until the bytes that are still on their way for stopped moves have been dropped.
  void hold_until_discarded(const std::shared_ptr<void>& token);

  // Reads and handles what the peer has sent, and gives whether any byte came.
  bool pump();
  // Handles the peer's END.
  void peer_ended(uint64_t id, const Status& status, std::string_view payload = {});
  // It is gone once the connection has closed.
  Channel& channel() { return *channel_; }

  template <class Fill>
  void send(Frame type, uint64_t id, Fill&& fill) {
    if (!closed_.ok()) return;
    channel_->send(type, id, fill);
    advance_soon();
  }
  void send(Frame type, uint64_t id = 0) {
    send(type, id, [](Buffer&) {});
  }
  void answer(uint64_t id, const Status& status, std::string_view payload = {});

 private:
  using Queue = std::list<Exchange*>;

  static void enqueue(Queue& queue, Exchange& exchange) noexcept;
  static Exchange& dequeue(Exchange& exchange);
  bool has_room(size_t cost) const;
  void enlist(const std::shared_ptr<Exchange>& exchange);
  void begin(Exchange& exchange);

  // Pumps until a byte comes or it is time to yield, and gives whether one came.
  bool listen(Seconds time);
  void handle(Frame type, uint64_t id, Reader& body);
  void serve(Frame type, uint64_t id, Reader& body);
  void supply(uint64_t id, Reader& body);
  // Has the reactor busy-poll for the peer's next request for a moment.
  void linger();
  void beat();

  // `advance` flushes frames, begins queued calls and finishes closing, once the current handler has
  // returned.
  void advance_soon() noexcept;
  void advance();
  void send_bye();
  bool close_channel();
  void finish_closing();

  Runtime& runtime_;
  Owner& owner_;
  const uint64_t id_;
  const Terms terms_;
  std::optional<Channel> channel_;
  RecentPatterns patterns_;
  const char* transport_ = "";
  Router router_;
  std::unordered_set<uint64_t> described_;  // Memory that the peer was shown with a push.
  Supplier* supplier_ = nullptr;

  std::unordered_map<uint64_t, std::shared_ptr<Exchange>> exchanges_;
  Queue queue_;      // Our calls that wait for room, or for their batch.
  Queue held_back_;  // Our pushes that wait until every abort is confirmed.
  std::unordered_set<uint64_t> claims_;
  uint64_t last_exchange_;
  size_t calls_ = 0, charged_ = 0, burst_ = 0;
  Timer batch_;

  Aborts aborts_{*this};
  IncomingPushes incoming_pushes_{*this};

  Timer heartbeat_;
  int silent_beats_ = 0;

  int spinners_ = 0;  // While a thread polls the stream, nobody needs waking.
  Seconds lingering_since_ = 0;
  Spinning spinning_;

  bool advancing_ = false, finished_ = false;
  bool draining_ = false, drained_ = false, peer_draining_ = false, peer_drained_ = false;
  Status closed_;
  bool severed_ = false;       // Nothing more is awaited from the peer.
  std::optional<Status> bye_;  // Until it is sent.
  int bye_delays_ = 0;
  std::vector<std::function<void()>> closed_callbacks_;
};

}  // namespace kvflow
