#include "store/visit.h"

namespace kvflow::store {

Visit::Visit(Link& link, Node& node)
    : Claim(link.shared_from_this()),
      node_(node.shared_from_this()),
      index_(node.storage->index),
      timer_(node.runtime.reactor) {
  on_settled = [this](Claim&) {
    finish();
    node_->ended(*this);
  };
}

bool Visit::try_to_answer() {
  if (concluded() || !waiting_) return true;
  const Status status = attempt([&] { waiting_ = !step(overdue_); });
  if (!status.ok()) conclude(status);
  return concluded() || !waiting_;
}

void Visit::wait_at_most(Seconds seconds) {
  if (std::exchange(timed_, true)) return;
  timer_.set(now() + seconds, [this] {
    overdue_ = true;
    node_->changed();
  });
}

void Visit::reply(std::string_view answer) {
  peer_waits_ = false;
  link_->answer(id_, {}, answer);
  conclude({});
}

void Visit::lend(uint8_t access, Seconds ttl, const Buffer& rest) {
  if (rest.size() > Channel::kMaxFrameNbytes - (64 << 10)) {
    throw Failure(Code::kCapacity, "the values lie in too many pieces for one call");
  }
  timer_.clear();
  std::string lent;
  if (access) {
    auto lease = std::make_shared<Lease>(runtime_, node_->grants);
    lent_ = node_->grants.find(lease->add(node_->memory, std::nullopt, access).descriptor().grant);
    lent = lent_->descriptor().encoded();
    lease_ = std::move(lease);
    lease_->on_end = [this](Operation& ended) {
      const auto keep = shared_from_this();
      conclude(ended.outcome.status);
      end_if_still();
    };
    lease_->set_deadline(now() + ttl, ttl);
  }
  grant(Buffer().put_text(lent).put_raw(rest.view()).view());
  if (!access) conclude({});
}

void Visit::halt() {
  timer_.clear();
  if (lease_) lease_->conclude({});
}

void Visit::hold(Id id) {
  if (index_[id].holders > kMaxHolders)
    throw Failure(Code::kCapacity, "too many calls are reading one value");
  held_.push_back(id);
  index_.hold(id);
}

void Visit::release_all() {
  for (; !held_.empty(); held_.pop_back()) index_.release(held_.back());
}

}  // namespace kvflow::store
