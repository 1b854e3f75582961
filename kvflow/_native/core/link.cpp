#include "core/link.h"

#include <sched.h>

#include "core/receive.h"
#include "core/send.h"

namespace kvflow {
namespace {

// Frames of our calls in flight, and so what the peer holds for them. Later calls wait their turn.
constexpr size_t kBudgetNbytes = 4 << 20;
constexpr size_t kMinCost = 1 << 10;
// Each way, whether in flight or waiting.
constexpr size_t kMaxCalls = 1 << 18;
constexpr size_t kMaxUnreadNbytes = 128 << 20;
// Beginning a large transfer may take a system call, and the caller is often an event loop. So after this
// many in a row with none ending, the rest begin together: when the link next advances, or after the delay.
constexpr size_t kMaxBurst = 8;
constexpr Seconds kBatchDelay = 1e-3;

void check_room_for_call(size_t calls) {
  if (calls >= kMaxCalls) throw Failure(Code::kCapacity, "the link already carries 262,144 calls");
}

}  // namespace

Link::Link(Runtime& runtime, Owner& owner, uint64_t id, Terms terms)
    : runtime_(runtime),
      owner_(owner),
      id_(id),
      terms_(terms),
      last_exchange_(terms.dialed),
      batch_(runtime.reactor),
      heartbeat_(runtime.reactor) {}

void Link::open(std::unique_ptr<Stream> stream) {
  stream->open([this] { pump(); });
  transport_ = stream->transport();
  channel_.emplace(std::move(stream));
  supplier_ = dynamic_cast<Supplier*>(router_.two_sided().get());
  heartbeat_.set(now() + terms_.heartbeat, [this] { beat(); });
  for (const auto& mover : router_.movers()) mover->open();
  advance_soon();
}

void Link::describe(const MemoryDescriptor& source, Buffer& out) {
  described_.insert(source.memory->id);
  source.encode(out);
}

void Link::unregistered(const Memory& memory) {
  const bool known = described_.erase(memory.id) || memory.published;
  if (known && router_.has_one_sided()) send(Frame::kForget, memory.id);
}

void Link::notice(const std::string& text) {
  runtime_.events.post(Event::Kind::kNotice, id_, 0, router_.transport(), {Code::kDevice, text});
}

void Link::submit(const std::shared_ptr<Exchange>& exchange) {
  if (!closed_.ok()) throw Failure(closed_);
  // A hand-off that has begun is one call, however many exchanges it takes.
  if ((draining_ || peer_draining_) && (claims_.empty() || exchange->claiming())) throw Failure(unlinked());
  const size_t cost = exchange->cost();
  if (cost + kMinCost > Channel::kMaxFrameNbytes) {
    throw Failure(Code::kInvalid, "the request alone takes more than 32 MiB; split the transfer");
  }
  check_room_for_call(calls_);
  enlist(exchange);
  const bool next = queue_.empty() && has_room(cost);
  const bool batched = exchange->role && !exchange->is_small() && ++burst_ > kMaxBurst;
  if (next && !batched) return begin(*exchange);
  enqueue(queue_, *exchange);
  if (!batched) return advance_soon();
  if (next) batch_.set(now() + kBatchDelay, [this] { advance_soon(); });
}

std::shared_ptr<Exchange> Link::ask(const BackendCall& call, std::string_view payload,
                                    std::function<void(const Status&, Reader&)> answered) {
  if (!closed_.ok()) return nullptr;
  std::string body(Buffer().put_text(call.backend).put(call.verb).put_raw(payload).view());
  const auto request =
      std::make_shared<Request>(shared_from_this(), Call::kBackend, std::move(body), call.opens_claim);
  request->on_end = [this, answered = std::move(answered)](Operation& ended) mutable {
    runtime_.monitor.defer(
        [self = shared_from_this(), answered = std::move(answered), outcome = std::move(ended.outcome)] {
          if (!self->closed_.ok()) return;
          Reader reply(outcome.payload);
          if (const Status status = attempt([&] { answered(outcome.status, reply); }); !status.ok())
            self->close(status);
        });
  };
  enlist(request);
  begin(*request);
  return request;
}

void Link::enlist(const std::shared_ptr<Exchange>& exchange) {
  exchange->id_ = last_exchange_ += 2;
  exchanges_.emplace(exchange->id_, exchange);
  ++calls_;
}

void Link::enqueue(Queue& queue, Exchange& exchange) noexcept {
  exchange.place_in_queue_ = {&queue, queue.insert(queue.end(), &exchange)};
}

Exchange& Link::dequeue(Exchange& exchange) {
  const auto [queue, place] = *std::exchange(exchange.place_in_queue_, std::nullopt);
  queue->erase(place);
  return exchange;
}

bool Link::has_room(size_t cost) const {
  // Cancelled calls leave their frames behind, so the backlog has a bound of its own.
  return (charged_ == 0 || charged_ + cost <= kBudgetNbytes) && channel_->backlog() <= kBudgetNbytes;
}

void Link::begin(Exchange& exchange) {
  // Until the peer confirms an abort, a slice of that push could still overwrite this one.
  if (aborts_.unconfirmed() && exchange.pushing()) return enqueue(held_back_, exchange);
  const auto keep = exchange.shared_from_this();
  if (!exchange.claiming())
    exchange.charged_ = std::max(exchange.cost() + exchange.notification.size(), kMinCost);
  charged_ += exchange.charged_;
  const Status status = attempt([&] { exchange.begin(); });
  if (!status.ok()) exchange.conclude(status);
}

void Link::adopt(std::shared_ptr<Exchange> exchange, uint64_t id) {
  exchange->id_ = id;
  exchange->peer_waits_ = true;
  exchanges_.emplace(id, std::move(exchange));
}

void Link::retire(Exchange& exchange) {
  if (exchange.place_in_queue_) dequeue(exchange);
  charged_ -= exchange.charged_;
  calls_ -= ours(exchange.id_);
  burst_ = 0;
  exchanges_.erase(exchange.id_);
  if (!queue_.empty() || draining_ || peer_draining_ || !closed_.ok()) advance_soon();
}

std::shared_ptr<Exchange> Link::find(uint64_t id) const {
  const auto found = exchanges_.find(id);
  return found == exchanges_.end() ? nullptr : found->second;
}

void Link::answer(uint64_t id, const Status& status, std::string_view payload) {
  if (payload.size() + kMinCost > Channel::kMaxFrameNbytes) {
    return answer(id, {Code::kCapacity, "the answer takes more than 32 MiB"});
  }
  claims_.erase(id);
  send(Frame::kEnd, id, [&](Buffer& out) {
    put_status(out, status);
    out.put_raw(payload);
  });
}

void Link::abort(uint64_t id, const Status& why, std::function<void()> over) {
  // This is sent even on a link that has ended, since its BYE may be delayed.
  channel_->send(Frame::kEnd, id, [&](Buffer& out) { put_status(out, why); });
  advance_soon();
  aborts_.add(id, std::move(over));
}

void Link::hold_until_discarded(const std::shared_ptr<void>& token) {
  if (!closed_.ok()) return;
  for (const auto& mover : router_.movers()) mover->hold_until_discarded(token);
}

bool Link::spin_for(const Exchange& exchange, Seconds started, Seconds limit) noexcept {
  if (exchange.concluded() || !exchange.is_small() || calls_ > 1 || runtime_.moves > 0) return false;
  if (!spinning_.pays(started)) return false;
  ++spinners_;
  advance_soon();
  Seconds time = started;
  for (; !exchange.concluded() && time < started + limit; time = now()) {
    if (listen(time) && exchange.concluded()) continue;
    Monitor::Unlock unlock(runtime_.monitor);
    sched_yield();
  }
  --spinners_;
  advance_soon();
  if (time >= started + Spinning::kMaxTime) spinning_.wasted(time - started, time);
  return !exchange.concluded() && time < started + Spinning::kMaxTime;
}

void Link::linger() {
  if (std::exchange(lingering_since_, now()) > 0) return;
  ++spinners_;
  runtime_.reactor.poll([this, keep = shared_from_this()] {
    const Seconds time = now(), waited = time - lingering_since_;
    const bool heard = listen(time);
    if (waited >= Spinning::kMaxTime) spinning_.wasted(heard ? waited : Spinning::kMaxTime, time);
    const bool expired = time - lingering_since_ >= Spinning::kMaxTime;
    if (closed_.ok() && runtime_.moves == 0 && !expired && spinning_.pays(time)) return true;
    lingering_since_ = 0;
    --spinners_;
    advance_soon();
    return false;
  });
}

bool Link::listen(Seconds time) {
  runtime_.monitor.run_deferred();
  const Seconds until = time + spinning_.between_yields(time);
  bool heard;
  while (!(heard = pump()) && closed_.ok() && !runtime_.monitor.wanted() && now() < until) continue;
  spinning_.yielding(now());
  return heard;
}

bool Link::pump() {
  if (severed_) return advance_soon(), false;
  const auto keep = shared_from_this();
  bool heard = false;
  const Status status = attempt([&] {
    heard = incoming_pushes_.read() > 0;
    if (!heard) return;
    silent_beats_ = 0;
    aborts_.heard();
    channel_->dispatch([&](Frame type, uint64_t id, Reader& body) {
      if (closed_.ok() || type == Frame::kEnd || type == Frame::kBye) handle(type, id, body);
    });
  });
  if (!status.ok()) sever(status);
  if (spinners_ == 0 || !closed_.ok() || channel_->backlog()) advance_soon();
  return heard;
}

void Link::peer_ended(uint64_t id, const Status& status, std::string_view payload) {
  if (const auto exchange = find(id)) exchange->peer_ended(status, payload);
  if (aborts_.confirm(id) && !held_back_.empty()) advance_soon();
}

void Link::handle(Frame type, uint64_t id, Reader& body) {
  switch (type) {
    case Frame::kPull:
    case Frame::kPush:
    case Frame::kCall:
      if (ours(id) || exchanges_.count(id)) throw malformed("a request whose id is taken");
      return serve(type, id, body);
    case Frame::kWant:
      return supply(id, body);
    case Frame::kHave:
      // A Send that still exists has held its grant until the receiver had the last byte.
      if (const auto send = std::dynamic_pointer_cast<Send>(find(id)); send && !ours(id)) send->conclude({});
      return;
    case Frame::kEnd: {
      const Status status = get_status(body);
      return peer_ended(id, status, body.rest());
    }
    case Frame::kBeat:
      return;
    case Frame::kDrain:
      peer_draining_ = true;
      for (const auto& mover : router_.movers()) mover->drain();
      return advance_soon();
    case Frame::kDrained:
      peer_drained_ = true;
      return advance_soon();
    case Frame::kForget:
      for (const auto& mover : router_.movers()) mover->forget(id);
      return;
    case Frame::kBye: {
      const Status why = get_status(body);
      return sever(why.ok() ? lost() : why);
    }
  }
  throw malformed("an unknown frame");
}

void Link::serve(Frame type, uint64_t id, Reader& body) {
  if (channel_->backlog() > kMaxUnreadNbytes) {
    throw Failure(Code::kPeerLost, "the peer goes on asking, with 128 MiB of answers unread");
  }
  const Status status = attempt([&] {
    check_room_for_call(exchanges_.size() - calls_);
    if (type == Frame::kPull) return Send::serve(*this, id, body);
    if (type == Frame::kPush) return Receive::serve(*this, id, body);
    const auto kind = body.get<Call>();
    if (kind != Call::kBackend) return owner_.called(*this, id, kind, body);
    Mover& mover = router_.named(body.get_text());
    mover.called(id, body.get<uint8_t>(), body);
  });
  if (status.code == Code::kProtocol) throw Failure(status);
  if (!status.ok()) answer(id, status);
  if (!status.ok() && type != Frame::kCall) {
    runtime_.counters->failed(
        type == Frame::kPull ? Counters::Role::kServedPull : Counters::Role::kServedPush, status.code);
  }
  // A request that was answered on the spot, such as a granted claim, often has another right behind it.
  const auto open = find(id);
  if (!(open && open->peer_waits_) && runtime_.moves == 0 && spinning_.pays(now())) linger();
}

void Link::supply(uint64_t id, Reader& body) {
  const auto offset = body.get<uint64_t>();
  const auto nbytes = body.get<uint64_t>();
  const auto lane = body.get<uint32_t>();
  auto source = std::dynamic_pointer_cast<Source>(find(id));
  if (source) source->check(offset, nbytes);
  if (!supplier_ || nbytes == 0 || (source && !source->source().device().on_host())) {
    throw malformed("a request for bytes that cannot be sent");
  }
  supplier_->supply(std::move(source), offset, nbytes, lane);
}

void Link::beat() {
  const auto keep = shared_from_this();
  // Beats are counted and not timed, so that a pause of this process does not count as the peer's silence.
  ++silent_beats_;
  pump();
  if (!closed_.ok()) return;
  int silence = silent_beats_;
  for (const auto& mover : router_.movers()) silence = std::max(silence, mover->beat());
  if ((silence - 1) * terms_.heartbeat >= terms_.liveness) {
    char text[80];
    snprintf(text, sizeof text, "the link was silent for %g s, the liveness limit", terms_.liveness);
    return sever({Code::kPeerLost, text});
  }
  show_life();
  heartbeat_.set(now() + terms_.heartbeat, [this] { beat(); });
}

bool Link::takes_calls() {
  pump();
  return !hung_up() && !draining_ && !peer_draining_;
}

void Link::drain() {
  if (std::exchange(draining_, true)) return;
  send(Frame::kDrain);
  for (const auto& mover : router_.movers()) mover->drain();
}

void Link::close(const Status& why, const Status& for_peer) noexcept {
  if (!closed_.ok()) return;
  const auto keep = shared_from_this();
  closed_ = why;
  bye_ = for_peer;
  advance_soon();
  batch_.clear();
  heartbeat_.clear();
  for (const auto& [id, exchange] : decltype(exchanges_)(exchanges_)) exchange->conclude(why);
  if (bye_delays_ == 0) send_bye();
  for (const auto& mover : router_.movers()) mover->close();
}

void Link::send_bye() {
  if (bye_) channel_->send(Frame::kBye, 0, [&](Buffer& out) { put_status(out, *bye_); });
  bye_.reset();
  channel_->flush();
  // The reason goes first, or the peer might see its lanes break before it knows why.
  if (supplier_) supplier_->disconnect();
}

void Link::show_life() {
  if (channel_->backlog() == 0) channel_->send(Frame::kBeat, 0, [](Buffer&) {});
  advance_soon();
}

void Link::sever(const Status& why) {
  severed_ = true;
  close(why);
  advance_soon();
}

std::shared_ptr<void> Link::delay_bye() {
  ++bye_delays_;
  return {nullptr, [self = shared_from_this()](void*) {
            --self->bye_delays_;
            self->advance_soon();
          }};
}

void Link::advance_soon() noexcept {
  if (std::exchange(advancing_, true)) return;
  runtime_.monitor.defer([self = shared_from_this()] {
    self->advancing_ = false;
    self->advance();
  });
}

void Link::advance() {
  if (!closed_.ok()) return finish_closing();
  channel_->flush();
  while (!held_back_.empty() && !aborts_.unconfirmed()) enqueue(queue_, dequeue(*held_back_.front()));
  while (!queue_.empty() && has_room(queue_.front()->cost())) begin(dequeue(*queue_.front()));
  const bool idle = calls_ == 0 && claims_.empty();
  if (idle && peer_draining_ && !std::exchange(drained_, true)) send(Frame::kDrained);
  if (idle && draining_ && peer_drained_ && channel_->backlog() == 0) return close(unlinked());
  const bool asleep = spinners_ == 0;
  if (channel_->stream().arm(asleep, asleep && channel_->backlog() > 0)) linger();
}

// A peer says BYE, or hangs up, only once it has stopped writing for our pushes.
bool Link::close_channel() {
  Stream& stream = channel_->stream();
  const bool gone = stream.hung_up();
  const bool delayed = bye_delays_ > 0 && !gone;
  delayed ? channel_->flush() : send_bye();
  if (delayed || (aborts_.awaited() && !gone && !severed_)) {
    if (stream.arm(!severed_, channel_->backlog() > 0))
      runtime_.monitor.defer([self = shared_from_this()] { self->pump(); });
    return false;
  }
  if (aborts_.unconfirmed()) stream.reset_on_close();
  severed_ = true;
  channel_.reset();
  incoming_pushes_.close();
  aborts_.clear();
  return true;
}

void Link::finish_closing() {
  if (channel_ && !close_channel()) return;
  if (!exchanges_.empty() || std::exchange(finished_, true)) return;
  router_.clear();
  owner_.unlinked(*this, closed_);
  for (const auto& callback : std::exchange(closed_callbacks_, {})) callback();
}

}  // namespace kvflow
