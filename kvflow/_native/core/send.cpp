#include "core/send.h"

#include "core/cursor.h"

namespace kvflow {
namespace {

void pack(Buffer& out, const Plan& plan, const Memory& memory) {
  if (plan.nbytes()) Cursor(plan, memory.bases, 0).gather(out.extend(plan.nbytes()), plan.nbytes());
}

}  // namespace

Send::Send(std::shared_ptr<Link> link, std::shared_ptr<Grant> grant, Plan plan, End destination)
    : Source(std::move(link)), dst_(std::move(destination)) {
  src_ = {grant->descriptor(), std::move(plan)};
  outcome.nbytes = src_.plan.nbytes();
  hold_.take(std::move(grant), [this](const Status& why) { conclude(why); });
}

void Send::serve(Link& link, uint64_t id, Reader& body) {
  auto grant = link.grants().find(body.get<uint64_t>());
  Plan plan = link.decode_plan(body);
  grant->check(plan, kRead);
  if (body.get<Protocol>() != Protocol::kInline || plan.nbytes() > kSmallNbytes) {
    const auto send =
        std::make_shared<Send>(link.shared_from_this(), std::move(grant), std::move(plan), End{});
    send->role = Counters::Role::kServedPull;
    return link.adopt(send, id);
  }
  if (!grant->memory().device.on_host()) throw malformed("a request for device memory inline");
  link.runtime().workers.yield_policy().note_small_transfer();
  // The copy is made under the lock, so the grant is held throughout and needs no later confirmation.
  link.send(Frame::kEnd, id, [&](Buffer& out) {
    put_status(out, {});
    pack(out, plan, grant->memory());
  });
  link.runtime().counters->served(Counters::Role::kServedPull, plan.nbytes());
}

size_t Send::cost() const {
  return dst_.plan.encoded_nbytes() +
         (protocol() == Protocol::kInline ? src_.plan.nbytes() : description_nbytes(src_));
}

Protocol Send::protocol() const { return link_->router().push_protocol(src_, dst_, link_->terms().complete); }

void Send::begin() {
  link_->send(Frame::kPush, id_, [&](Buffer& out) {
    dst_.plan.encode(out.put(dst_.descriptor.grant));
    const Protocol how = protocol();
    out.put(how);
    if (how == Protocol::kInline) {
      runtime_.workers.yield_policy().note_small_transfer();
      pack(out, src_.plan, *src_.descriptor.memory);
    }
    if (how != Protocol::kDescribed) return;
    link_->describe(src_.descriptor, out);
    src_.plan.encode(out);
  });
  peer_waits_ = true;
}

void Send::answered(std::string_view payload) {
  outcome.transport = payload;
  succeed();
}

void Send::halt() {
  if (!pushing() || !peer_waits_ || notifying()) return;
  peer_waits_ = false;
  peer_may_read_ = true;
  link_->abort(id_, outcome.status, [this] {
    peer_may_read_ = false;
    end_if_still();
  });
}

void Send::release() {
  hold_.release();
  Exchange::release();
}

}  // namespace kvflow
