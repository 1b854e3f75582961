// Something that is lent to a peer, from its request until it says how that went.
#pragma once

#include "core/link.h"

namespace kvflow {

// It is an exchange, so a peer that cancels, dies or falls silent settles it like any other.
class Claim : public Exchange {
 public:
  Claim(std::shared_ptr<Link> link, std::string terms)
      : Exchange(std::move(link)), terms_(std::move(terms)) {}

  std::string_view terms() const { return terms_; }

  // Tells the peer what it may use. The claim stays open.
  void grant(std::string_view parts) {
    peer_waits_ = false;
    link_->answer(id_, {}, Buffer().put(id_).put_raw(parts).view());
  }

  std::function<void(Claim&)> on_settled;

  bool brief() const override { return false; }

 private:
  size_t cost() const override { return 0; }
  void begin() override {}
  void answered(std::string_view) override { succeed(); }
  void release() override {
    if (on_settled) std::exchange(on_settled, nullptr)(*this);
    Exchange::release();
  }

  std::string terms_;
};

}  // namespace kvflow
