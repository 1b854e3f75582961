// The end of a transfer that owns the source: our push, or a peer's pull.
#pragma once

#include "core/grant.h"
#include "core/link.h"

namespace kvflow {

class Send : public Source {
 public:
  Send(std::shared_ptr<Link> link, std::shared_ptr<Grant> grant, Plan plan, End destination);

  // Serves a PULL frame.
  static void serve(Link& link, uint64_t id, Reader& body);

  bool is_small() const override { return src_.plan.nbytes() <= kSmallNbytes; }

 private:
  Protocol protocol() const;
  size_t cost() const override;
  bool pushing() const override { return link_->ours(id_); }
  void begin() override;
  void answered(std::string_view payload) override;

  void halt() override;
  bool busy() const override { return Source::busy() || peer_may_read_; }
  void release() override;

  End dst_;
  Hold hold_;
  bool peer_may_read_ = false;
};

}  // namespace kvflow
