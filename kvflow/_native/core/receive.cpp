#include "core/receive.h"

#include "core/cursor.h"
#include "core/link.h"

namespace kvflow {
namespace {

void unpack(std::string_view payload, const Plan& plan, const Memory& memory) {
  if (!memory.device.on_host()) throw malformed("inline bytes for device memory");
  if (payload.size() != plan.nbytes()) throw malformed("a payload of the wrong size");
  if (!payload.empty()) Cursor(plan, memory.bases, 0).scatter(payload.data(), payload.size());
}

}  // namespace

Receive::Receive(std::shared_ptr<Link> link, End source, std::shared_ptr<Grant> grant, Plan plan)
    : Exchange(std::move(link)) {
  src = std::move(source);
  dst = {grant->descriptor(), std::move(plan)};
  outcome.nbytes = dst.plan.nbytes();
  hold_.take(std::move(grant), [this](const Status& why) { conclude(why); });
}

void Receive::serve(Link& link, uint64_t id, Reader& body) {
  link.incoming_pushes().check_not_withdrawn(id);
  auto grant = link.grants().find(body.get<uint64_t>());
  Plan plan = link.decode_plan(body);
  grant->check(plan, kWrite);
  grant->pushed_to = true;
  const auto protocol = body.get<Protocol>();
  if (protocol == Protocol::kInline) {
    link.runtime().workers.yield_policy().note_small_transfer();
    unpack(body.rest(), plan, grant->memory());
    link.runtime().counters->served(Counters::Role::kServedPush, plan.nbytes());
    return link.answer(id, {}, link.transport());
  }
  End source;
  if (protocol == Protocol::kDescribed) source = {MemoryDescriptor::decode(body), link.decode_plan(body)};
  const auto receive = std::make_shared<Receive>(link.shared_from_this(), std::move(source), std::move(grant),
                                                 std::move(plan));
  receive->pushed_ = true;
  receive->role = Counters::Role::kServedPush;
  link.adopt(receive, id);
  const Status status = attempt([&] { receive->start(link.router().route(*receive).mover); });
  if (!status.ok()) receive->conclude(status);
  if (!receive->ended()) return link.incoming_pushes().opened(id);
  link.channel().flush();  // The sender may be spinning, and need not wait while this end tidies up.
}

size_t Receive::cost() const { return src.plan.encoded_nbytes() + (is_small() ? dst.plan.nbytes() : 0); }

void Receive::begin() {
  const Route route = link_->router().route(*this);
  if (route.prefers_inline) runtime_.workers.yield_policy().note_small_transfer();
  if (route.prefers_inline || (route.mover && route.mover->traits().mode != Mover::Mode::kUnattended)) {
    peer_waits_ = true;
    link_->send(Frame::kPull, id_, [&](Buffer& out) {
      src.plan.encode(out.put(src.descriptor.grant));
      out.put(route.prefers_inline ? Protocol::kInline : Protocol::kRequested);
    });
  }
  if (!route.prefers_inline) start(route.mover);
}

void Receive::start(Mover* mover) {
  if (!mover) throw Failure(Link::out_of_reach());
  chosen_ = mover;
  exchange = id_;
  mover->start(*this);
}

void Receive::moved(const Status& status) {
  if (concluded()) return end_if_still();
  // Staging names a wire only once a slice has crossed it.
  outcome.transport = dst.nbytes() ? transport : link_->router().current().traits().transport;
  // For a push, the sender itself checks that its source was still held when this END reaches it.
  if (pushed_ && status.ok()) return succeed();
  // If the source has died, that is the cause to report, and a read that seemed to work proves nothing.
  if (!status.ok()) return conclude(link_->hung_up() ? Link::lost() : status);
  if (chosen_->traits().mode == Mover::Mode::kUnattended) {
    return (proves_life ? link_->left() : link_->hung_up()) ? conclude(Link::lost()) : succeed();
  }
  have_all_ = true;
  link_->send(Frame::kHave, id_);
}

void Receive::answered(std::string_view payload) {
  if (is_small() && !chosen_) {
    unpack(payload, dst.plan, *dst.descriptor.memory);
    outcome.transport = link_->transport();
  } else if (!have_all_) {
    throw malformed("a confirmation before the last byte");
  }
  succeed();
}

void Receive::halt() {
  stop();
  if (pushed_ && moving()) bye_delay_ = link_->delay_bye();
}

void Receive::release() {
  bye_delay_ = nullptr;
  IncomingPushes& pushes = link_->incoming_pushes();
  if (pushed_) peer_waits_ ? pushes.answered(id_) : pushes.confirm_abort(id_, outcome.status);
  hold_.release();
  Exchange::release();
}

}  // namespace kvflow
