// Something that is lent to a peer, from its request until it says how that went.
#pragma once

#include "core/link.h"

namespace kvflow {

// It is an exchange, so a peer that cancels, dies or falls silent settles it like any other.
class Claim : public Exchange {
 public:
  using Exchange::Exchange;

  // Tells the peer what it may use, after the id by which it is to settle. The claim stays open.
  void grant(std::string_view answer) {
    peer_waits_ = false;
    link_->answer(id_, {}, Buffer().put(id_).put_raw(answer).view());
  }

  // The id in what `grant` sent. A reply that is too short gives 0, which is no exchange's id.
  static uint64_t id_in(std::string_view reply) {
    return reply.size() < sizeof id_ ? 0 : Reader(reply).get<uint64_t>();
  }

  std::function<void(Claim&)> on_settled;

  bool is_small() const override { return false; }

 private:
  size_t cost() const override { return 0; }
  void begin() override {}
  void answered(std::string_view) override { succeed(); }
  void release() override {
    if (on_settled) std::exchange(on_settled, nullptr)(*this);
    Exchange::release();
  }
};

}  // namespace kvflow
