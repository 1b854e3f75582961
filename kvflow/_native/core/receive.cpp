#include "core/receive.h"

#include "core/cursor.h"
#include "core/link.h"

namespace kvflow {
namespace {

void unpack(std::string_view payload, const Plan& plan, const Memory& memory) {
  if (!memory.device.on_host()) throw malformed("enclosed bytes for device memory");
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
  const auto carriage = body.get<Carriage>();
  if (carriage == Carriage::kInline) {
    link.runtime().workers.yield_policy().hurry();
    unpack(body.rest(), plan, grant->memory());
    link.runtime().counters->served(Counters::Role::kServedPush, plan.nbytes());
    return link.answer(id, {}, link.transport());
  }
  End source;
  if (carriage == Carriage::kExposed) source = {MemoryDescriptor::decode(body), link.decode_plan(body)};
  const auto receive = std::make_shared<Receive>(link.shared_from_this(), std::move(source), std::move(grant),
                                                 std::move(plan));
  receive->pushed_ = true;
  receive->role = Counters::Role::kServedPush;
  link.adopt(receive, id);
  const Status status = attempt([&] { receive->start(link.attach(*receive)); });
  if (!status.ok()) receive->conclude(status);
  if (!receive->ended()) link.incoming_pushes().opened(id);
}

size_t Receive::cost() const { return src.plan.encoded_nbytes() + (brief() ? dst.plan.nbytes() : 0); }

void Receive::begin() {
  Mover* const mover = link_->attach(*this);
  if (mover && mover->abilities().reach == Mover::Reach::kAlone) return start(mover);
  const bool enclosed = link_->encloses(src, dst);
  if (enclosed) runtime_.workers.yield_policy().hurry();
  if (mover || enclosed) {
    peer_waits_ = true;
    link_->send(Frame::kPull, id_, [&](Buffer& out) {
      src.plan.encode(out.put(src.descriptor.grant));
      out.put(enclosed ? Carriage::kInline : Carriage::kAsked);
    });
  }
  if (!enclosed) start(mover);
}

void Receive::start(Mover* mover) {
  if (!mover) throw Failure(Link::out_of_reach());
  chosen_ = mover;
  exchange = id_;
  mover->start(*this);
}

void Receive::moved(const Status& status) {
  if (concluded()) return end_if_still();
  outcome.transport = carrier;
  // A pusher judges for itself whether it held on, when it hears that all has landed.
  if (pushed_ && status.ok()) return succeed();
  // A source that is gone vouches for nothing, and explains any failure.
  if (!status.ok()) return conclude(link_->hung_up() ? Link::lost() : status);
  if (chosen_->abilities().reach == Mover::Reach::kAlone) {
    return (proves_life ? link_->left() : link_->hung_up()) ? conclude(Link::lost()) : succeed();
  }
  have_all_ = true;
  link_->send(Frame::kHave, id_);
}

void Receive::answered(std::string_view payload) {
  if (brief() && !chosen_) {
    unpack(payload, dst.plan, *dst.descriptor.memory);
    outcome.transport = link_->transport();
  } else if (!have_all_) {
    throw malformed("a confirmation before the last byte");
  }
  succeed();
}

void Receive::halt() {
  stop();
  if (pushed_ && moving()) farewell_delay_ = link_->delay_farewell();
}

void Receive::release() {
  farewell_delay_ = nullptr;
  IncomingPushes& pushes = link_->incoming_pushes();
  if (pushed_) peer_waits_ ? pushes.answered(id_) : pushes.confirm_abort(id_, outcome.status);
  hold_.release();
  Exchange::release();
}

}  // namespace kvflow
