#include "core/exchange.h"

#include "core/link.h"

namespace kvflow {

Exchange::Exchange(std::shared_ptr<Link> link) : Operation(link->runtime()), link_(std::move(link)) {}

void Exchange::peer_ended(const Status& status, std::string_view payload) {
  peer_waits_ = false;
  if (concluded()) return;
  if (!status.ok() || notifying_) return conclude(status);
  if (claiming()) link_->keep_open(id_);
  answered(payload);
}

void Exchange::call(Call kind, std::string_view payload) {
  peer_waits_ = true;
  link_->send(Frame::kCall, id_, [&](Buffer& out) { out.put(kind).put_raw(payload); });
}

void Exchange::succeed() {
  if (notification.empty()) return conclude({});
  notifying_ = true;
  call(Call::kMessage, notification);
}

void Exchange::release() {
  if (peer_waits_) link_->answer(id_, outcome.status, outcome.transport);
  if (peer_waits_ && notifying_)
    outcome.status.text += "; the bytes landed, and the notification may yet arrive";
  link_->retire(*this);
}

}  // namespace kvflow
